"""`anyrank diff`: how two runs differ, and where they part."""

import heapq
import json
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from ...general_util import RunError, printable
from ..config import Node
from ..config.tree import map_leaves
from ..runs import MetricKey, StoredRun, checkpoint, fetch, open_run
from ..runs.pinning import Inputs, data_checksums, differences, some_of
from ..runs.run_folder import WEIGHTS
from .history import Line, all_lines
from .runs import as_text, code_labels, lasting_attempts, settings_of

_MAX_LISTED = 10
_DATA = ("fingerprint", "sizes", "input_shape", "num_outputs", "classes", "mean", "std")
_HARDWARE = "device hosts launcher world_size engine precision layout micro_batch_size threads"

Section = list[str]
"""A verdict, and the lines below it."""


def diff(a: Path, b: Path) -> str:
    """The text to print. Its last line is JSON. Reads the runs, and executes nothing of them."""
    runs = [open_run(fetch(folder, "latest")) for folder in (a, b)]
    config = _differing(*(settings_of(run) | {"run_dir": None} for run in runs))
    inputs = differences(*map(Inputs.of_run, runs))
    for key in inputs.files:
        name = "starting weights" if key == "init_from" else f"contents of {key}"
        config[name] = [run.stored.files[key]["sha256"][:12] for run in runs]
    metrics, first_step = _compare_metrics(*(run.path for run in runs))
    try:
        weights, largest = _compare_weights(*runs)
    except RunError as error:
        weights, largest = [f"cannot be read: {error}"], None
    attempts = [lasting_attempts(run.stored) for run in runs]
    versions = ([attempt.get("versions") or {} for attempt in each] for each in attempts)
    sections = {
        "Config": _listed(config),
        "Code": _compare_code(runs, inputs.code),
        "Data": _recorded(*(_data_of(run, inputs.data) for run in runs)),
        "Versions": _recorded(*map(_in_turn, versions)),
        "Hardware": _recorded(*(_in_turn(each, _HARDWARE.split()) for each in attempts)),
        "Metrics": metrics,
        "Weights": weights,
    }
    lines = [
        f"{name}, {run.status} (at step {run.stored.step} of {run.stored.total_steps})"
        for name, run in zip([f"A: {a}", f"B: {b}"], runs, strict=True)
    ] + [""]
    for title, (verdict, *details) in sections.items():
        lines += [f"{title}: {verdict}", *(f"  {line}" for line in details)]
    result = {"config": config, "first_step": first_step, "weights": largest}
    # JSON has no NaN or infinity.
    result = map_leaves(result, lambda _, v: str(v) if v != v or v in (math.inf, -math.inf) else v)
    return "\n".join([*map(printable, lines), "", json.dumps(result, default=str, skipkeys=True)])


def _differing(a: Node, b: Node) -> dict[str, list[Any]]:
    """A missing key equals a null one, as a key that a later release added does."""
    pairs = {key: (a.get(key), b.get(key)) for key in {**a, **b}}
    return {
        key: [ours, theirs]
        for key, (ours, theirs) in pairs.items()
        if as_text(ours) != as_text(theirs) or isinstance(ours, str) != isinstance(theirs, str)
    }


def _listed(differing: dict[str, list[Any]]) -> Section:
    lines = [f"{key}: {as_text(a):.200} -> {as_text(b):.200}" for key, (a, b) in differing.items()]
    return ["different" if lines else "the same", *lines]


def _recorded(a: Node, b: Node) -> Section:
    return _listed(_differing(a, b)) if a and b else ["not recorded for both runs"]


def _data_of(run: StoredRun, checksums: list[str]) -> Node:
    """The rest of the record is bookkeeping, which may differ between releases for equal data."""
    data, known = run.stored.data or {}, data_checksums(run.stored.data)
    return {key: data[key] for key in _DATA if key in data} | {n: known[n] for n in checksums}


def _in_turn(attempts: list[Node], keys: Sequence[str] = ()) -> Node:
    """Each key, or each of `keys`, with all its values: a run may have resumed elsewhere."""
    return {
        key: ", then ".join(dict.fromkeys(as_text(each[key]) for each in attempts if key in each))
        for key in chain(*attempts)
        if key in keys or not keys
    }


def _compare_code(runs: list[StoredRun], modules: list[str]) -> Section:
    labels = code_labels([(run.path, run.stored) for run in runs])
    ours, theirs = (run.snapshot() for run in runs)
    verdict, *lines = _recorded(*({"version": label} if label else {} for label in labels))
    commits = _differing(*(_in_turn(run.stored.attempts, ["git_commit"]) for run in runs))
    named = {"imported modules": modules, "files": ours and theirs and ours.differences(theirs)}
    lines += [f"{k} that differ: {some_of(v, _MAX_LISTED)}" for k, v in named.items() if v]
    return [verdict, *lines, *_listed(commits)[1:]]


def _compare_metrics(a: Path, b: Path) -> tuple[Section, int | None]:
    """Also the first logged step at which the runs differ."""
    same = None
    merged = heapq.merge(_logged_steps(a), _logged_steps(b), key=lambda logged: logged[0])
    for (step, since_a, ours), (next_step, since_b, theirs) in pairwise(merged):
        names = [name for name in ours if since_a == since_b or not name.startswith("train/")]
        pairs = {n: [ours[n], theirs[n]] for n in names if step == next_step and n in theirs}
        if differing := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            before = "" if same is None else f", and are the same up to step {same}"
            return [f"the runs part at step {step}{before}", *_listed(differing)[1:]], step
        if pairs.keys() - {"lr"}:  # Equal rates alone are no sign that the runs are the same.
            same = step
    if same is None:
        return ["the runs have logged no step that can be compared"], None
    return [f"the same at every step that both logged, up to step {same}"], None


def _logged_steps(folder: Path) -> Iterator[tuple[int, int, Line]]:
    """A step, the step after which its training values were averaged, and its values."""
    since = 0
    for step, lines in groupby(all_lines(folder), key=lambda line: line["step"]):
        # Speeds, and whatever else a callback measures, may differ between runs that learn alike.
        values = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for line in lines
            for name, value in line.items()
            if (key := MetricKey.parse(name)).is_measured or key.split == "lr"
        }
        yield step, since, values
        since = step if "train/loss" in values else since


def _compare_weights(a: StoredRun, b: StoredRun) -> tuple[Section, float | None]:
    """The final weights of finished runs; else the latest step of both; else each one's latest.

    Also gives the largest difference, if every tensor has its counterpart.
    """
    saved_a, saved_b = _saved_weights(a), _saved_weights(b)
    if not saved_a or not saved_b:
        return ["not compared, because a run has saved none"], None
    step_a, step_b = max(saved_a), max(saved_b)
    if a.status == b.status == "finished":
        step_a, step_b = a.stored.final_step or step_a, b.stored.final_step or step_b
    elif common := saved_a.keys() & saved_b.keys():
        step_a = step_b = max(common)
    x, y = _tensors_in(saved_a[step_a]), _tensors_in(saved_b[step_b])
    gaps = {n: _gap(x[n], y[n]) for n in sorted(x.keys() & y) if x[n].shape == y[n].shape}
    changed = sorted((name for name in gaps if gaps[name]), key=lambda name: -gaps[name])
    lines = [f"{name}  by up to {gaps[name]:.3g}" for name in changed[:_MAX_LISTED]]
    if unmatched := sorted((x | y).keys() - gaps.keys()):
        lines.append(f"in one run only, or in different shapes: {some_of(unmatched, _MAX_LISTED)}")
    verdict = f"{len(changed)} of {len(gaps)} tensors differ" if lines else "identical"
    when = f"at step {step_a}" if step_a == step_b else f"A at step {step_a}, B at step {step_b}"
    return [f"{verdict} ({when})", *lines], max(gaps.values()) if gaps and not unmatched else None


def _saved_weights(run: StoredRun) -> dict[int, Path]:
    saved = {n: checkpoint.checkpoint_path(run.path, n) for n in checkpoint.saved_steps(run.path)}
    final = {run.stored.final_step or 0: run.path / WEIGHTS} if run.status == "finished" else {}
    return saved | final


def _tensors_in(source: Path) -> dict[str, Any]:
    """The model's, in a file of weights or a checkpoint. Only this imports torch."""
    from ..runs.weights import read_weights

    entries = (
        checkpoint.open_checkpoint(source).entries(weights=True)
        if source.is_dir()
        else read_weights(source).items()
    )
    # BatchNorm's counter of steps is no weight, and would dwarf those that are.
    return {
        name.removeprefix("model/"): value.to_dense()
        for name, value in entries
        if hasattr(value, "to_dense") and value.numel() and not name.endswith("num_batches_tracked")
    }


def _gap(a: Any, b: Any) -> float:
    """The largest difference. Where only one value is finite, it is the largest float."""
    a, b = (each.cdouble() if each.is_complex() else each.double() for each in (a, b))
    is_same = (a == b) | (a.isnan() & b.isnan())
    return float((a - b).abs().masked_fill(is_same, 0).nan_to_num(sys.float_info.max).max())

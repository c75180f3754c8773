"""`anyrank diff`: how two runs differ, and where they part."""

import heapq
import json
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ...general_util.errors import UserError
from ...general_util.logger import printable
from ..config.schema import Node
from ..config.tree import map_leaves
from ..runs.checkpoint import MANIFEST, Checkpoint, checkpoint_path, saved_steps
from ..runs.metrics import MetricKey
from ..runs.pinning import Inputs, data_checksums, differences, some_of
from ..runs.run_folder import WEIGHTS
from ..runs.stored_run import StoredRun, open_run
from .history import Line, all_lines
from .runs import as_text, code_labels, git_state, read_run, settings_of

_MAX_LISTED = 10
_MAX_TEXT = 200
_CHUNK = 2**22
_DATA = ("fingerprint", "sizes", "input_shape", "num_outputs", "classes", "mean", "std")
_HARDWARE = "device hosts launcher world_size engine precision layout micro_batch_size threads"

Section = list[str]
"""A verdict, and the lines below it."""


def diff(a: Path, b: Path) -> str:
    """The text to print. Its last line is JSON. Reads the runs, and executes nothing of them."""
    runs = [open_run(a), open_run(b)]
    summaries = [read_run(folder, str(folder), "last") for folder in (a, b)]
    config = _differing(*map(settings_of, runs))
    config.pop("run_dir", None)
    inputs = differences(*map(Inputs.of_run, runs))
    for key in inputs.files:
        name = "starting weights" if key == "init_from" else f"contents of {key}"
        config[name] = [run.stored.files[key]["sha256"][:12] for run in runs]
    try:
        metrics, first_step = _compare_metrics(a, b)
    except OSError as error:
        raise UserError(f"cannot read the metrics: {error}.\nMake the file readable.") from error
    try:
        weights, largest = _compare_weights(*runs)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        weights, largest = [f"cannot be read: {error}"], None
    versions = ([attempt.get("versions") for attempt in run.attempts] for run in summaries)
    sections = {
        "Config": _listed(config),
        "Code": _compare_code(runs, code_labels(summaries), inputs.code),
        "Data": _recorded(*(_data_of(run, inputs.data) for run in runs)),
        "Versions": _recorded(*map(_in_turn, versions)),
        "Hardware": _recorded(*(_in_turn(run.attempts, _HARDWARE.split()) for run in summaries)),
        "Metrics": metrics,
        "Weights": weights,
    }
    lines = [
        f"{letter}: {run.name}, {run.status} ({run.detail or f'at step {run.step}'})"
        for letter, run in zip("AB", summaries, strict=True)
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
    lines = [f"{key}: {_shortened(a)} -> {_shortened(b)}" for key, (a, b) in differing.items()]
    return ["different" if lines else "the same", *lines]


def _shortened(value: Any) -> str:
    return f"{text[:_MAX_TEXT]}…" if len(text := as_text(value)) > _MAX_TEXT else text


def _recorded(a: Node, b: Node) -> Section:
    if not a or not b:
        return [f"not recorded for {'B' if a else 'A' if b else 'either run'}"]
    return _listed(_differing(a, b))


def _data_of(run: StoredRun, checksums: list[str]) -> Node:
    """The rest of the record is bookkeeping, which may differ between releases for equal data."""
    data, known = run.stored.data or {}, data_checksums(run.stored.data)
    return {key: data[key] for key in _DATA if key in data} | {n: known[n] for n in checksums}


def _in_turn(attempts: list[Any], keys: Sequence[str] = ()) -> Node:
    """Each key, or each of `keys`, with all its values: a run may have resumed elsewhere."""
    attempts = [each for each in attempts if isinstance(each, dict)]
    known = dict.fromkeys(key for attempt in attempts for key in attempt)
    return {
        key: ", then ".join(dict.fromkeys(as_text(each[key]) for each in attempts if key in each))
        for key in keys or known
        if key in known
    }


def _compare_code(runs: list[StoredRun], labels: list[Any], modules: list[str]) -> Section:
    if not all(labels):
        return ["unknown: the runs have no checksum of the source or git commit to compare"]
    a, b = (", then ".join(label) for label in labels)
    lines = [f"the same ({a})"] if a == b else ["different", f"{a} -> {b}"]
    states = [git_state(run.path, run.attempt()) for run in runs]
    if states[0] != states[1] and all(states) and states[0] not in labels[0]:
        lines.append(f"git: {states[0]} -> {states[1]}")
    if modules:
        lines.append(f"imported modules that differ: {some_of(modules, _MAX_LISTED)}")
    ours, theirs = (run.snapshot() for run in runs)
    if ours and theirs and (names := ours.differences(theirs)):
        lines.append(f"files that differ: {some_of(names, _MAX_LISTED)}")
    return lines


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
    if (common := saved_a.keys() & saved_b.keys()) and not a.status == b.status == "finished":
        step_a = step_b = max(common)
    in_a, in_b = _tensors_in(saved_a[step_a]), _tensors_in(saved_b[step_b])
    pairs = ((name, _read(*in_a[name]), _read(*in_b[name])) for name in sorted(in_a.keys() & in_b))
    gaps = {name: _gap(x.reshape(-1), y.reshape(-1)) for name, x, y in pairs if x.shape == y.shape}
    changed = sorted((name for name in gaps if gaps[name][0]), key=lambda name: -gaps[name][0])
    width = max(map(len, changed[:_MAX_LISTED]), default=0)
    lines = [
        f"{name:{width}}  by up to {gaps[name][0]:.3g}, {gaps[name][1]:.3g} of its norm"
        for name in changed[:_MAX_LISTED]
    ]
    if unmatched := sorted((in_a | in_b).keys() - gaps.keys()):
        lines.append(f"in one run only, or in different shapes: {some_of(unmatched, _MAX_LISTED)}")
    verdict = f"{len(changed)} of {len(gaps)} tensors differ" if lines else "identical"
    when = f"at step {step_a}" if step_a == step_b else f"A at step {step_a}, B at step {step_b}"
    # JSON has no infinity.
    largest = min(max(gaps.values())[0], sys.float_info.max) if gaps and not unmatched else None
    return [f"{verdict} ({when})", *lines], largest


def _saved_weights(run: StoredRun) -> dict[int, Path]:
    saved = {step: checkpoint_path(run.path, step) for step in saved_steps(run.path)}
    if run.status == "finished" and (run.path / WEIGHTS).is_file():
        saved[run.stored.step] = run.path / WEIGHTS
    return saved


def _tensors_in(source: Path) -> dict[str, tuple[Path, str]]:
    """The file and the key of each of the model's tensors, in a weights file or a checkpoint."""
    files, prefix = [source], ""
    if source.is_dir():  # Unverified, since `open_checkpoint` would read the optimizer's state too.
        files = list(Checkpoint(source, json.loads((source / MANIFEST).read_bytes())).files)
        prefix = "model/"
    tensors = {}
    for path in files:
        with safe_open(path, framework="np") as file:
            for key in file.keys():  # noqa: SIM118
                # BatchNorm's counter of steps is no weight, and would dwarf those that are.
                if key.startswith(prefix) and not key.endswith("num_batches_tracked"):
                    tensors[key.removeprefix(prefix)] = path, key
    return tensors


def _read(path: Path, key: str) -> np.ndarray:
    # Importing torch takes seconds, so it is left for the types that numpy lacks.
    with safe_open(path, framework="np") as file:
        if not file.get_slice(key).get_dtype().startswith(("BF16", "F8")):
            return file.get_tensor(key)
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key).float().numpy()


def _gap(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The largest difference, and the norm of the difference over the larger of the two norms."""
    largest, squares = 0.0, np.zeros(3)
    wide = np.result_type(a, b, np.float64)
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _CHUNK):
            x, y = (values[start : start + _CHUNK].astype(wide) for values in (a, b))
            gap = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
            if not np.isfinite(gap).all():  # Only one run's value is finite.
                return math.inf, math.inf
            largest = max(largest, float(gap.max()))
            squares += [np.square(np.abs(v[np.isfinite(v)])).sum() for v in (gap, x, y)]
        return largest, float(np.sqrt(squares[0] / squares[1:].max())) if largest else 0.0

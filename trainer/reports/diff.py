"""`anyrank diff`: how two runs differ, and where they part."""

import json
import math
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ...general_util.errors import UserError
from ...general_util.terminal import printable
from ..config.identity import flatten
from ..runs.checkpoint import MANIFEST, Checkpoint, checkpoint_path, saved_steps
from ..runs.metrics import MetricKey
from ..runs.pinning import Differences, Inputs, differences, some_of
from ..runs.run_folder import RECORD, WEIGHTS
from ..runs.stored_run import StoredRun, open_run
from .history import all_lines, near_first_difference
from .runs import (
    FINISHED,
    as_text,
    attempts_that_count,
    code_labels,
    code_versions,
    extension_of,
    summarize,
)

# Comparing two runs' weights, one tensor at a time.


_CHUNK = 2**22
_PREFIX = "model/"


@dataclass(frozen=True)
class TensorDifference:
    name: str
    largest: float
    """Infinite where only one run's value is finite."""
    relative: float
    """The norm of the difference over the larger of the two norms."""


@dataclass(frozen=True)
class WeightDifferences:
    steps: tuple[int, int]
    tensors: list[TensorDifference]
    """Those that both runs have in one shape, the largest difference first."""
    unmatched: list[str]


@dataclass(frozen=True)
class _Stored:
    file: Path
    key: str
    shape: list[int]
    dtype: str

    def read(self) -> np.ndarray:
        # Importing torch takes seconds, so it is left for the types that numpy lacks.
        needs_torch = self.dtype.startswith(("BF16", "F8"))
        with safe_open(self.file, framework="pt" if needs_torch else "np") as file:
            tensor = file.get_tensor(self.key)
        return (tensor.float().numpy() if needs_torch else tensor).reshape(-1)


def compare_weights(a: StoredRun, b: StoredRun) -> WeightDifferences | None:
    """The final weights of finished runs; else the latest step of both; else each one's latest."""
    saved_a, saved_b = _saved_weights(a), _saved_weights(b)
    if not saved_a or not saved_b:
        return None
    steps = max(saved_a), max(saved_b)
    if (common := saved_a.keys() & saved_b.keys()) and not a.status == b.status == FINISHED:
        steps = max(common), max(common)
    in_a, in_b = _index(saved_a[steps[0]]), _index(saved_b[steps[1]])
    matched = {name for name in in_a if name in in_b and in_a[name].shape == in_b[name].shape}
    tensors = [_difference(name, in_a[name].read(), in_b[name].read()) for name in matched]
    tensors.sort(key=lambda tensor: (-tensor.largest, tensor.name))
    return WeightDifferences(steps, tensors, sorted((in_a.keys() | in_b.keys()) - matched))


def _saved_weights(run: StoredRun) -> dict[int, Path]:
    saved = {step: checkpoint_path(run.path, step) for step in saved_steps(run.path)}
    if run.status == FINISHED and (run.path / WEIGHTS).is_file():
        saved[run.stored.step] = run.path / WEIGHTS
    return saved


def _index(source: Path) -> dict[str, _Stored]:
    """Where each tensor of a weights file, or of a checkpoint's folder, is stored."""
    files, prefix = ([source], "") if source.is_file() else (_checkpoint_files(source), _PREFIX)
    index = {}
    for path in files:
        with safe_open(path, framework="np") as file:
            for key in file.keys():  # noqa: SIM118
                # BatchNorm's counter of steps is no weight, and would dwarf those that are.
                if key.startswith(prefix) and not key.endswith("num_batches_tracked"):
                    part = file.get_slice(key)
                    stored = _Stored(path, key, part.get_shape(), part.get_dtype())
                    index[key.removeprefix(prefix)] = stored
    return index


def _checkpoint_files(folder: Path) -> list[Path]:
    """Unverified, since `open_checkpoint` would read the optimizer's state too."""
    return list(Checkpoint(folder, json.loads((folder / MANIFEST).read_bytes())).files)


def _difference(name: str, a: np.ndarray, b: np.ndarray) -> TensorDifference:
    largest, squares = 0.0, np.zeros(3)
    wide = np.result_type(a, b, np.float64)
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _CHUNK):
            x, y = (values[start : start + _CHUNK].astype(wide) for values in (a, b))
            same = (x == y) | (np.isnan(x) & np.isnan(y))
            gap = np.where(same, 0, np.abs(x - y))
            if not np.isfinite(gap).all():
                return TensorDifference(name, math.inf, math.inf)
            largest = max(largest, float(gap.max()))
            squares += [np.square(np.abs(v[np.isfinite(v)])).sum() for v in (gap, x, y)]
        relative = float(np.sqrt(squares[0] / squares[1:].max())) if largest else 0.0
    return TensorDifference(name, largest, relative)


# Finding the first logged step at which two runs differ.


@dataclass(frozen=True)
class Parting:
    last_same_step: int | None
    step: int | None = None
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The metrics that differ at `step`."""


@dataclass(frozen=True)
class _Logged:
    step: int
    values: dict[str, Any]
    averaged_since: int
    """The training values are means over the steps after this one."""


def find_parting(a: Path, b: Path) -> Parting:
    start_a, start_b = near_first_difference(a, b)
    steps_b = _logged_steps(b, start_b)
    theirs, last_same_step = next(steps_b, None), None
    for ours in _logged_steps(a, start_a):
        while theirs and theirs.step < ours.step:
            theirs = next(steps_b, None)
        if theirs is None:
            break
        if theirs.step > ours.step:
            continue
        same_span = ours.averaged_since == theirs.averaged_since
        pairs = {
            name: (value, theirs.values[name])
            for name, value in ours.values.items()
            if name in theirs.values and (same_span or MetricKey.parse(name).split != "train")
        }
        if differing := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            return Parting(last_same_step, ours.step, differing)
        # Equal rates alone are no sign that the runs are the same.
        if pairs.keys() - {"lr"}:
            last_same_step = ours.step
    return Parting(last_same_step)


def _is_compared(key: MetricKey) -> bool:
    """Speeds, and whatever else a callback measures, may differ between runs that learn alike."""
    return key.is_measured or key.split == "lr"


def _logged_steps(folder: Path, start: int) -> Iterator[_Logged]:
    averaged_since = 0
    for step, lines in groupby(all_lines(folder, start=start), key=lambda line: line["step"]):
        values = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for line in lines
            for name, value in line.items()
            if _is_compared(MetricKey.parse(name))
        }
        yield _Logged(step, values, averaged_since)
        if "train/loss" in values:
            averaged_since = step


_MAX_LISTED = 10
_MAX_VALUE_LENGTH = 200
_HARDWARE = (
    "device",
    "hosts",
    "launcher",
    "world_size",
    "engine",
    "precision",
    "layout",
    "micro_batch_size",
    "threads",
)

Section = tuple[str, list[str]]
"""A verdict, and the lines below it."""


def diff(a: Path, b: Path) -> str:
    """The text to print. Its last line is JSON. Reads the runs, and executes nothing of them."""
    runs = _open(a), _open(b)
    config = _differing(*(flatten(run.config) | extension_of(run) for run in runs))
    config.pop("run_dir", None)
    found = differences(*map(Inputs.of_run, runs))
    for key in found.files:
        ours, theirs = (run.stored.files[key]["sha256"][:12] for run in runs)
        config["starting weights" if key == "init_from" else f"contents of {key}"] = ours, theirs
    try:
        parting = find_parting(a, b)
    except OSError as error:
        raise UserError(f"cannot read the metrics: {error}.\nMake the file readable.") from error
    weights, largest = _weights(*runs)
    sections = {
        "Config": _listed(config),
        "Code": _code(*runs, found),
        "Data": _recorded(*(run.stored.data or {} for run in runs)),
        "Versions": _recorded(*map(_versions, runs)),
        "Hardware": _recorded(*map(_hardware, runs)),
        "Metrics": _metrics(parting),
        "Weights": weights,
    }
    lines = [f"{letter}: {_heading(run)}" for letter, run in zip("AB", runs, strict=True)] + [""]
    for title, (verdict, details) in sections.items():
        lines += [f"{title}: {verdict}", *(f"  {line}" for line in details)]
    result = {"config": config, "first_step": parting.step, "weights": largest}
    return "\n".join([*map(printable, lines), "", json.dumps(_as_json(result))])


def _open(folder: Path) -> StoredRun:
    if not (folder / RECORD).is_file():
        raise UserError(
            f"{printable(str(folder))} is not a run folder: it has no {RECORD}.\n"
            "Name the folders of two runs. `anyrank report FOLDER` lists the runs of a sweep."
        )
    return open_run(folder)


def _heading(run: StoredRun) -> str:
    summary = summarize(run.path, str(run.path))
    return f"{summary.name}, {summary.status} ({summary.detail or f'at step {run.stored.step}'})"


def _differing(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A missing key equals a null one, as a key that a later release added does."""
    pairs = {key: (a.get(key), b.get(key)) for key in {**a, **b}}
    return {
        key: (ours, theirs)
        for key, (ours, theirs) in pairs.items()
        if as_text(ours) != as_text(theirs) or isinstance(ours, str) != isinstance(theirs, str)
    }


def _listed(differing: dict[str, tuple[Any, Any]]) -> Section:
    def shown(value: Any) -> str:
        text = as_text(value)
        return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"

    lines = [f"{key}: {shown(a)} -> {shown(b)}" for key, (a, b) in differing.items()]
    return ("different" if lines else "the same"), lines


def _recorded(a: dict[str, Any], b: dict[str, Any]) -> Section:
    if not a or not b:
        return f"not recorded for {'B' if a else 'A' if b else 'either run'}", []
    return _listed(_differing(a, b))


def _code(a: StoredRun, b: StoredRun, found: Differences) -> Section:
    versions = [code_versions(a), code_versions(b)]
    labels = code_labels(versions)
    if not all(labels):
        return "unknown: the runs have no checksum of the source or git commit to compare", []
    texts = [", then ".join(label) for label in labels]
    is_same = labels[0] == labels[1]
    lines = [] if is_same else [f"{texts[0]} -> {texts[1]}"]
    states = [run[-1].git_state for run in versions]
    if states[0] != states[1] and all(states) and states[0] not in labels[0]:
        lines.append(f"git: {states[0]} -> {states[1]}")
    if found.code:
        lines.append(f"imported modules that differ: {some_of(found.code, _MAX_LISTED)}")
    ours, theirs = a.snapshot(), b.snapshot()
    if ours and theirs and (names := ours.differences(theirs)):
        lines.append(f"files that differ: {some_of(names, _MAX_LISTED)}")
        if ours.files and theirs.files:
            folders = [str(snapshot.path.absolute()) for snapshot in (ours, theirs)]
            lines.append(f"see how with: diff -ru {shlex.join(folders)}")
    return f"the same ({texts[0]})" if is_same else "different", lines


def _versions(run: StoredRun) -> dict[str, str]:
    recorded = (attempt.get("versions") for attempt in attempts_that_count(run))
    return _in_turn([versions for versions in recorded if isinstance(versions, dict)])


def _hardware(run: StoredRun) -> dict[str, str]:
    attempts = attempts_that_count(run)
    return _in_turn([{key: each[key] for key in _HARDWARE if key in each} for each in attempts])


def _in_turn(attempts: list[dict[str, Any]]) -> dict[str, str]:
    """Each key with all the values that it had, since a run may have resumed elsewhere."""
    keys = dict.fromkeys(key for attempt in attempts for key in attempt)
    return {
        key: ", then ".join(dict.fromkeys(as_text(each[key]) for each in attempts if key in each))
        for key in keys
    }


def _metrics(parting: Parting) -> Section:
    same = parting.last_same_step
    if parting.step is not None:
        before = "" if same is None else f", and are the same up to step {same}"
        return f"the runs part at step {parting.step}{before}", _listed(parting.values)[1]
    if same is None:
        return "the runs have logged no step that can be compared", []
    return f"the same at every step that both logged, up to step {same}", []


def _weights(a: StoredRun, b: StoredRun) -> tuple[Section, float | None]:
    """Also the largest difference, if every tensor has its counterpart."""
    try:
        found = compare_weights(a, b)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        return (f"cannot be read: {error}", []), None
    if found is None:
        return ("not compared, because a run has saved none", []), None
    step_a, step_b = found.steps
    when = f"at step {step_a}" if step_a == step_b else f"A at step {step_a}, B at step {step_b}"
    changed = [tensor for tensor in found.tensors if tensor.largest]
    width = max((len(tensor.name) for tensor in changed[:_MAX_LISTED]), default=0)
    lines = [
        f"{tensor.name:{width}}  by up to {tensor.largest:.3g}, {tensor.relative:.3g} of its norm"
        for tensor in changed[:_MAX_LISTED]
    ]
    if found.unmatched:
        names = some_of(found.unmatched, _MAX_LISTED)
        lines.append(f"in one run only, or in different shapes: {names}")
    verdict = f"{len(changed)} of {len(found.tensors)} tensors differ" if lines else "identical"
    largest = found.tensors[0].largest if found.tensors and not found.unmatched else None
    # JSON has no infinity.
    return (f"{verdict} ({when})", lines), largest and min(largest, sys.float_info.max)


def _as_json(value: Any) -> Any:
    """A config may hold what JSON cannot, such as .inf or a date. Those become text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or value is None or isinstance(value, int | str) else str(value)

"""Comparing two runs' weights, one tensor at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ..storage.checkpoint import MANIFEST, Checkpoint, checkpoint_path, saved_steps
from ..storage.run_folder import WEIGHTS, Run
from .runs import FINISHED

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


def compare_weights(a: Run, b: Run) -> WeightDifferences | None:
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


def _saved_weights(run: Run) -> dict[int, Path]:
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

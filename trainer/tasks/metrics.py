"""The built-in metrics of a whole split, as scikit-learn defines them.

They come from counts and from sorted scores, so neither the batches nor the ranks change them.
Each is a mean over the classes, labels or amounts for which it is defined, or else NaN.
"""

import math
from typing import Any

import numpy as np
import torch

from ...data.batch import is_pair
from ...data.splits import DataInfo
from ...general_util.tensors import in_full_precision
from ..config import Settings, task_kind
from ..runs import MetricKey
from ..runs.metrics import CLASS_METRICS
from .task import TaskRunner

MAX_SCORES = 2**26
"""The most scores, and the most targets, that are kept. ImageNet's val has 50 million scores."""
_NAMES = {"classification": CLASS_METRICS, "binary": CLASS_METRICS, "regression": ("r2",)}


def balances_classes(settings: Settings) -> bool:
    return settings.task.get("weight") == "balanced" and task_kind(settings.task) != "custom"


class BuiltInMetrics:
    """Rank 0 feeds it the whole split."""

    def __init__(self, settings: Settings, info: DataInfo, task: TaskRunner) -> None:
        self.names = _names_for(settings, info)
        task.feeds_metrics |= bool(self.names)
        self._positive = int(info.positive != 0)
        # Under a user's loss, outputs of another width may be anything, such as embeddings.
        self._classes = None if task.compares_logits or not info.classes else len(info.classes)

    def reset(self) -> None:
        self._kept: list[tuple[np.ndarray, ...]] = []
        """For each batch: rows of scores, their targets, and each row's best column.

        Targets that are classes are a vector. Labels and amounts have the scores' shape.
        """
        self._scores = self._targets = 0

    def update(self, pair: Any) -> None:
        """With a task's (outputs, targets)."""
        if not (self.names and is_pair(pair) and all(torch.is_tensor(t) and t.dim() for t in pair)):
            return
        # Copies, since a feed or a compiled model may reuse their memory.
        scores, targets = (in_full_precision(t.detach()).cpu().numpy().copy() for t in pair)
        if scores.size == targets.size > 0:
            width = targets.shape[1] if targets.ndim == 2 else 1
            scores, targets = scores.reshape(-1, width), targets.reshape(-1, width)
        elif _has_class_axis(scores, targets):
            is_last = math.prod(scores.shape[:-1]) == targets.size
            scores = scores if is_last else np.moveaxis(scores, 1, -1)
            is_counted = targets.ravel() >= 0
            scores = scores.reshape(targets.size, -1)[is_counted]
            targets = targets.ravel()[is_counted]
        else:
            return
        self._scores, self._targets = self._scores + scores.size, self._targets + targets.size
        if self._targets <= MAX_SCORES:
            kept = scores if self._scores <= MAX_SCORES else scores[:0].copy()
            self._kept.append((kept, targets, scores.argmax(1).astype(np.int32)))

    def compute(self) -> dict[str, float]:
        """Empty if the task's outputs are no scores of its targets."""
        kept, self._kept = self._kept, []  # Training needs the memory.
        if self._targets > MAX_SCORES or len({(s.shape[1], t.ndim) for s, t, _ in kept}) != 1:
            return {}
        scores, targets, best = map(np.concatenate, zip(*kept, strict=True))
        scores = scores if self._scores <= MAX_SCORES else scores[:0]
        with np.errstate(divide="ignore", invalid="ignore"):
            columns = self._by_column(scores, targets, best)
        names = [name for name in self.names if columns and name in columns[0]]
        return {name: _mean(column[name] for column in columns) for name in names}

    def _by_column(self, scores: Any, targets: Any, best: Any) -> list[dict[str, float]]:
        """The metrics of each amount, label or class."""
        if "r2" in self.names:
            return list(map(_r2, scores.T, targets.T)) if targets.ndim == 2 else []
        # Only the whole split can tell a user's logits from probabilities.
        are_probabilities = _are_shares(scores)
        if targets.ndim == 2:
            truth, said = targets.T > 0.5, (0.5 if are_probabilities else 0) < scores.T
            columns = (scores.T, truth, said) if self._positive else (scores.T * -1, ~truth, ~said)
            fits = _are_shares(targets) and self._classes in (None, 2)
            return list(map(_of_class, *columns)) if fits else []
        if not (are_probabilities and np.allclose(scores.sum(1), 1, atol=0.01)):
            scores = torch.from_numpy(scores).float().softmax(1).numpy()
        width = scores.shape[1]
        classes = [self._positive] if width == 2 else range(width)
        fits = self._classes in (None, width)
        return [
            _of_class(scores[:, n], targets == n, best == n, width > 2) for n in classes if fits
        ]


def _names_for(settings: Settings, info: DataInfo) -> tuple[str, ...]:
    """Those that a source's labels call for, or else the kind that optimized_metric names."""
    of_data = (info.encoding or info.text or {}).get("task", "classification")
    if "target" in settings.data.source.keys and of_data in _NAMES:
        return _NAMES.get(task_kind(settings.task), _NAMES[of_data])
    asked = MetricKey.parse(settings.optimized_metric or "").last_name
    asked = "" if (settings.metrics or {}).get(asked) else asked
    if asked in CLASS_METRICS or balances_classes(settings):
        return CLASS_METRICS
    return ("r2",) if asked == "r2" else ()


def _has_class_axis(scores: np.ndarray, targets: np.ndarray) -> bool:
    """As the second or the last."""
    widths = (scores.shape[1], scores.shape[-1]) if scores.ndim > 1 and scores.size else ()
    return targets.dtype.kind != "f" and any(scores.size == targets.size * n for n in widths)


def _are_shares(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def _of_class(scores: Any, truth: Any, said: Any, is_one_of_many: bool = False) -> dict[str, float]:
    """Against the rest. A label, or the positive of two classes, has its negatives' recall too."""
    count, hits, alarms = (np.float64(np.count_nonzero(v)) for v in (truth, truth & said, said))
    recall, specificity = hits / count, 1 - (alarms - hits) / (len(truth) - count)
    values = {
        "balanced_acc": recall if is_one_of_many else (recall + specificity) / 2,
        # A class that is only ever predicted lowers a macro mean, but has no score of its own.
        "f1": 2 * hits / (count + alarms) if count or is_one_of_many else math.nan,
    }
    if not len(scores):
        return values
    if not count or np.isnan(scores := np.ascontiguousarray(scores)).any():
        return values | {"auroc": math.nan, "ap": math.nan}
    # A tie counts as half a win, and shares one threshold.
    positives, everyone = np.sort(scores[truth]), np.sort(scores)
    below = everyone.searchsorted(positives)
    wins = (below + everyone.searchsorted(positives, "right")).sum() / 2 - count**2 / 2
    precisions = (count - positives.searchsorted(positives)) / (len(scores) - below)
    return values | {"auroc": wins / (count * (len(scores) - count)), "ap": precisions.mean()}


def _r2(predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The terms are sorted, so that their sums round alike on any ranks."""
    errors, targets = predicted - targets.astype(np.float64), np.sort(targets).astype(np.float64)
    variance = targets.var() if targets[0] < targets[-1] else math.nan
    return {"r2": 1 - np.sort(errors**2).mean() / variance}


def _mean(values: Any) -> float:
    defined = [float(value) for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan

"""The built-in metrics of a whole split, as scikit-learn defines them.

They come from counts and from sorted scores, so neither the batches nor the ranks change them.
Each is a mean over the classes, labels or amounts for which it is defined, or else NaN.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...data.batch import is_pair
from ...data.splits import DataInfo
from ...general_util.distributed.world import World
from ..config.schema import Settings, task_kind
from ..runs.metrics import CLASS_METRICS, MetricKey
from .task import TaskRunner

MAX_SCORES = 2**26
"""The most samples × classes for auroc, ap and r2. ImageNet's validation set has 50 million."""
_NAMES = {"classification": CLASS_METRICS, "binary": CLASS_METRICS, "regression": ("r2",)}
Columns = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""For each class, label or amount, and each sample: the score, the truth, and the model's answer.

One batch cannot tell a user's logits from probabilities, so a label's answers have both readings on
a first axis, with that of logits last. Amounts have no answers.
"""


def balances_classes(settings: Settings) -> bool:
    return settings.task.get("weight") == "balanced" and task_kind(settings.task) != "custom"


def gather_on_rank_0(world: World, value: Any) -> list[Any]:
    """Every rank's value. The other ranks get an empty list."""
    values = [value] * world.size if world.rank == 0 else []
    if world.size > 1:
        dist.gather_object(value, values or None, 0, world.control)
    return values


class BuiltInMetrics:
    def __init__(self, settings: Settings, info: DataInfo, task: TaskRunner, world: World) -> None:
        self.names = _names_for(settings, info)
        task.feeds_metrics |= bool(self.names)
        self._positive, self._world = int(info.positive != 0), world
        # Under a user's loss, outputs of another width may be anything, such as embeddings.
        self._classes = None if task.compares_logits or not info.classes else len(info.classes)

    def reset(self) -> None:
        self._counts: dict[tuple[int, bool] | None, Any] = defaultdict(int)
        """By the number of columns and whether they are classes, which no batch may change."""
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._size, self._has_logits = 0, False

    def update(self, pair: Any) -> None:
        """With a task's (outputs, targets)."""
        if not (
            self.names and is_pair(pair) and all(map(torch.is_tensor, pair)) and pair[1].numel()
        ):
            return
        outputs, targets = pair[0].detach().float(), pair[1].detach()
        has_classes = outputs.numel() != targets.numel()
        if not (
            columns := (self._of_classes if has_classes else self._of_labels)(outputs, targets)
        ):
            self._counts[None] = 0
            return
        scores, truth, said = columns
        form = len(truth), has_classes and len(truth) > 1
        self._counts[form] += 0 if said is None else _confusion(truth, said)
        self._size += scores.size
        if self._size <= MAX_SCORES:  # Copies, since a feed or a compiled model may reuse memory.
            self._kept.append((scores.copy(), truth.copy()))

    def _of_classes(self, outputs: Tensor, targets: Tensor) -> Columns | None:
        if "r2" in self.names or targets.is_floating_point() or outputs.dim() < 2:
            return None
        is_last = outputs.shape[:-1].numel() == targets.numel()
        rows = (outputs if is_last else outputs.movedim(1, -1)).flatten(0, -2).cpu()
        if len(rows) != targets.numel() or self._classes not in (None, rows.shape[1]):
            return None
        are_probabilities = rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.01
        labels = targets.flatten().cpu().numpy()
        scores = (rows if are_probabilities else rows.softmax(1)).numpy()[labels >= 0]
        classes = np.array([self._positive] if rows.shape[1] == 2 else range(rows.shape[1]))
        truth, said = (classes[:, None] == n for n in (labels[labels >= 0], scores.argmax(1)))
        return scores.T[classes], truth, said[None]

    def _of_labels(self, outputs: Tensor, targets: Tensor) -> Columns | None:
        """Or of amounts."""
        width = targets.shape[1] if targets.dim() == 2 else 1
        scores, wanted = (t.reshape(-1, width).float().cpu().numpy().T for t in (outputs, targets))
        if "r2" in self.names:
            return scores, wanted, None
        if wanted.min() < 0 or wanted.max() > 1 or (self._classes or 2) != 2:
            return None
        self._has_logits |= bool(scores.min() < 0 or scores.max() > 1)
        truth, said = wanted > 0.5, np.stack([scores > 0.5, scores > 0])
        return (scores, truth, said) if self._positive else (-scores, ~truth, ~said)

    def compute(self) -> dict[str, float]:
        """Collective. Empty if the task's outputs are no scores of its targets."""
        if not self.names:
            return {}
        local = dict(self._counts), self._size, self._has_logits
        counts, sizes, has_logits = zip(*self._world.gather(local), strict=True)
        forms = {form for of_rank in counts for form in of_rank}
        if len(forms) != 1 or not (form := forms.pop()):
            return {}
        by_rank = gather_on_rank_0(self._world, self._kept if sum(sizes) <= MAX_SCORES else [])
        values: dict[str, Any] = {}
        with np.errstate(divide="ignore", invalid="ignore"):
            if np.ndim(total := sum(of_rank.get(form, 0) for of_rank in counts)):
                values = _of_counts(np.take(total, -1 if any(has_logits) else 0, 1), form[1])
            if kept := [batch for of_rank in by_rank for batch in of_rank]:
                scores, truth = (np.concatenate(side, 1) for side in zip(*kept, strict=True))
                rows = list(map(_r2 if "r2" in self.names else _ranking, scores, truth))
                values |= {name: [row[name] for row in rows] for name in rows[0]}
        self.reset()  # Training needs the memory.
        return self._world.broadcast({n: _mean(values[n]) for n in self.names if n in values})


def _names_for(settings: Settings, info: DataInfo) -> tuple[str, ...]:
    """Those that a source's labels call for, or else the kind that optimized_metric names."""
    of_data = (info.encoding or info.text or {}).get("task", "classification")
    if "target" in settings.data.source.keys and of_data in _NAMES:
        return _NAMES.get(task_kind(settings.task), _NAMES[of_data])
    asked = MetricKey.parse(settings.optimized_metric or "").last_name
    asked = None if (settings.metrics or {}).get(asked) else asked
    if asked in CLASS_METRICS or balances_classes(settings):
        return CLASS_METRICS
    return ("r2",) if asked == "r2" else ()


def _confusion(truth: np.ndarray, said: np.ndarray) -> np.ndarray:
    """4 × readings × columns."""
    hits, positives = (truth & said).sum(-1), truth.sum(-1)
    false_alarms = said.sum(-1) - hits
    return np.stack(
        [hits, positives - hits, false_alarms, truth.shape[1] - positives - false_alarms]
    )


def _of_counts(confusion: np.ndarray, has_classes: bool) -> dict[str, Any]:
    """A label, or the positive of two classes, has a second recall: that of its negatives."""
    hits, misses, false_alarms, rejections = confusion
    recall, specificity = hits / (hits + misses), rejections / (rejections + false_alarms)
    balanced = recall if has_classes else map(_mean, zip(recall, specificity, strict=True))
    return {"balanced_acc": balanced, "f1": 2 * hits / (2 * hits + false_alarms + misses)}


def _ranking(scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Of one class against the rest. A tie counts as half a win, and shares one threshold."""
    positives, everyone = np.sort(scores[truth]), np.sort(scores)
    count, below = len(positives), everyone.searchsorted(positives)
    if not count or np.isnan(everyone[-1]):
        return {"auroc": math.nan, "ap": math.nan}
    wins = (below + everyone.searchsorted(positives, "right")).sum() / 2 - count**2 / 2
    precisions = (count - positives.searchsorted(positives)) / (len(scores) - below)
    return {"auroc": wins / (count * (len(scores) - count)), "ap": precisions.mean()}


def _r2(predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The terms are sorted, so that their sums round alike on any ranks."""
    errors, targets = predicted - targets.astype(np.float64), np.sort(targets).astype(np.float64)
    variance = targets.var() if targets[0] < targets[-1] else math.nan
    return {"r2": 1 - np.sort(errors**2).mean() / variance}


def _mean(values: Any) -> float:
    defined = [float(value) for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan

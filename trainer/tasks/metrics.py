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


class BuiltInMetrics:
    """Takes a task's (outputs, targets) apart into a column for each class, label or amount."""

    def __init__(self, settings: Settings, info: DataInfo, task: TaskRunner, world: World) -> None:
        self.names = _names_for(settings, info)
        task.feeds_metrics |= bool(self.names)
        self._positive, self._world = info.positive != 0, world
        # Under a user's loss, outputs of another width may be anything, such as embeddings.
        self._classes = None if task.compares_logits or not info.classes else len(info.classes)

    def reset(self) -> None:
        self._counts: dict[int, Any] = defaultdict(int)
        """By the number of columns, which must be the same in all batches."""
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._size, self._has_logits, self._has_classes = 0, False, False

    def update(self, pair: Any) -> None:
        if not (self.names and is_pair(pair) and all(map(torch.is_tensor, pair))):
            return
        outputs, targets = (tensor.detach().cpu() for tensor in pair)
        if not (targets.dim() and targets.numel()):
            return
        width = targets.shape[1] if targets.dim() == 2 else 1
        columns: Any
        if outputs.numel() != targets.numel():
            columns = self._of_classes(outputs.float(), targets.flatten())
        elif "r2" in self.names:
            columns = outputs.reshape(-1, width).float(), targets.reshape(-1, width).float(), None
        else:
            columns = self._of_labels(
                outputs.reshape(-1, width).float(), targets.reshape(-1, width)
            )
        if columns is None:
            self._counts[0] = 0
            return
        scores, truth, said = columns
        self._counts[truth.shape[1]] += 0 if said is None else _confusion(truth, said)
        self._size += scores.numel()
        if self._size <= MAX_SCORES:  # Copies, since a feed or a compiled model may reuse memory.
            self._kept.append((scores.numpy().T.copy(), truth.numpy().T.copy()))

    def _of_classes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """The scores, whether each is its sample's class, and whether the model says that it is."""
        if "r2" in self.names or labels.is_floating_point() or outputs.dim() < 2:
            return None
        is_last = outputs.shape[:-1].numel() == len(labels)
        scores = (outputs if is_last else outputs.movedim(1, -1)).flatten(0, -2)
        if len(scores) != len(labels) or self._classes not in (None, scores.shape[1]):
            return None
        scores, labels = scores[labels >= 0], labels[labels >= 0]
        if (scores < 0).any() or ((scores.sum(1) - 1).abs() > 0.01).any():
            scores = scores.softmax(1)
        classes = torch.arange(scores.shape[1])
        said = scores.argmax(1, keepdim=True)
        if len(classes) == 2:
            classes = classes[[int(self._positive)]]
            scores = scores[:, classes]
        self._has_classes = len(classes) > 1
        return scores, labels[:, None] == classes, (said == classes).expand(2, -1, -1)

    def _of_labels(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """A batch cannot tell a user's logits from probabilities, so both readings count."""
        if ((targets < 0) | (targets > 1)).any() or (self._classes or 2) != 2:
            return None
        self._has_logits |= bool(((scores < 0) | (scores > 1)).any())
        truth, said = targets > 0.5, torch.stack([scores > 0.5, scores > 0])
        return (scores, truth, said) if self._positive else (-scores, ~truth, ~said)

    def compute(self) -> dict[str, float]:
        """Collective. Empty if the task's outputs are no scores of its targets."""
        if not self.names:
            return {}
        world = self._world
        local = dict(self._counts), self._size, self._has_logits, self._has_classes
        counts, sizes, has_logits, has_classes = zip(*world.gather(local), strict=True)
        widths = {width for of_rank in counts for width in of_rank}
        if len(widths) != 1 or not (width := widths.pop()):
            return {}
        by_rank: list[Any] = [self._kept if sum(sizes) <= MAX_SCORES else []] * world.size
        if world.size > 1:
            dist.gather_object(by_rank[0], by_rank if world.rank == 0 else None, 0, world.control)
        kept = [batch for of_rank in by_rank for batch in of_rank] if world.rank == 0 else []
        with np.errstate(divide="ignore", invalid="ignore"):
            values: dict[str, Any] = {}
            if "r2" not in self.names:
                total: Any = sum(of_rank.get(width, 0) for of_rank in counts)
                values = _of_counts(total[:, int(any(has_logits))].numpy(), any(has_classes))
            if kept:
                scores, truth = (np.concatenate(side, 1) for side in zip(*kept, strict=True))
                rows = list(map(_r2 if "r2" in self.names else _ranking, scores, truth))
                values |= {name: [row[name] for row in rows] for name in rows[0]}
        self.reset()
        return world.broadcast({name: _mean(values[name]) for name in self.names if name in values})


def _names_for(settings: Settings, info: DataInfo) -> tuple[str, ...]:
    """Those that the data's labels call for, or else the kind that optimized_metric names."""
    asked = MetricKey.parse(settings.optimized_metric or "").last_name
    if not asked and settings.task.get("weight") == "balanced":
        asked = "balanced_acc"
    if "target" not in settings.data.source.keys or (info.text and not info.num_outputs):
        is_users = (settings.metrics or {}).get(asked)
        return next((names for names in _NAMES.values() if asked in names and not is_users), ())
    of_data = (info.encoding or info.text or {}).get("task", "classification")
    return _NAMES.get(task_kind(settings.task)) or _NAMES[of_data]


def _confusion(truth: Tensor, said: Tensor) -> Tensor:
    """True and false positives, and true and false negatives: 4 × readings × columns."""
    hits, positives = (truth & said).sum(1), truth.sum(0)
    false_alarms = said.sum(1) - hits
    return torch.stack(
        [hits, false_alarms, len(truth) - positives - false_alarms, positives - hits]
    )


def _of_counts(counts: np.ndarray, has_classes: bool) -> dict[str, Any]:
    """A label, or the positive of two classes, has a second recall: that of its negatives."""
    hits, false_alarms, rejections, misses = counts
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

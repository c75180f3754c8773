"""data=custom: building a user's datasets, and learning their shapes and classes from samples."""

import inspect
import itertools
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from ..general_util import UserError
from ..general_util.seeding import Stream, derive
from ..general_util.tensors import digest, tensors_in
from ..trainer.config import Node, locate, task_kind
from ..trainer.config.schema import held_out_nodes, named_nodes
from .batch import IGNORED, has_several_inputs, is_pair, targets_of
from .hash_samples import MAX_READ_BYTES, Survey, places_to_read, survey_dataset
from .order import Mixture, with_sources_apart
from .read_samples import DatasetSamples, looks_at, peek, peek_lazily, spaced_places
from .source import Source, awaits_an_argument, build_dataset, callable_for, number_of
from .splits import DataInfo, Splits
from .streams.batch_feed import open_stream

_MAX_SCANNED_TARGETS, _HIGHEST_CLASS = 200_000, 999_999
_FINGERPRINTED_SAMPLES, _COMPARED_SAMPLES = 32, 4


class CustomDatasets(Source):
    """One reading of a few spaced samples of each split gives the shapes, the kind of targets and
    the fingerprint, and shows whether reading repeats."""

    def load(self) -> tuple[Splits, DataInfo]:
        data, known = self.data, self.known
        nodes = {"train": data.train or {}, **held_out_nodes(data)}
        if known and len(nodes) > 1 and not self.val_cut(nodes):
            del nodes["train"]
        collate = callable_for(data, "collate")
        splits = {name: self._open(name, node, collate) for name, node in nodes.items()}
        readings = {name: _read_spaced(samples, times=2) for name, samples in splits.items()}
        self._spaced = {name: first for name, (first, _) in readings.items()}
        repeats = all(digest(first) == digest(second) for first, second in readings.values())
        repeats &= all(samples.stream.repeats for samples in splits.values() if samples.stream)
        if repeats:  # A lazy reader may read a sample twice.
            splits = {name: as_lazy_as_possible(samples) for name, samples in splits.items()}
        info = DataInfo(fingerprint=digest(self._spaced), repeats=repeats)
        batch = next(iter(self._spaced.values()))[0]
        has_several = has_several_inputs(batch) and _compares_outputs(self.settings.task)
        self._targets_of: Callable[[Any], Any] = itemgetter(-1) if has_several else targets_of
        if has_several and all(isinstance(inputs, Tensor) for inputs in batch[:-1]):
            info = replace(info, several_inputs=list(map(_shape_and_dtype, batch[:-1])))
        elif is_pair(batch) and isinstance(batch[0], Tensor):
            shape, dtype = _shape_and_dtype(batch[0]).values()
            info = replace(info, input_shape=shape, input_dtype=dtype)
        ends_with_targets = has_several or is_pair(batch)
        classes, outputs = self._outputs(splits, self._targets_of(batch), ends_with_targets)
        if not known and ends_with_targets and task_kind(self.settings.task) == "auto":
            self._refuse_yes_or_no_floats(splits["train"])
        return dict(splits), replace(info, classes=classes, num_outputs=outputs)

    @staticmethod
    def survey(split: str, samples: Any, info: DataInfo) -> Survey:
        # Under one key, splits that make their samples at random would make the same ones.
        return survey_dataset(samples, derive(0, Stream.SPLIT, number_of(split), 0), info.repeats)

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        for name, samples in splits.items():
            # A val split that was cut out still has the training set's transform.
            if (transform := self.transform_for(name)) is not samples.transform:
                splits[name] = replace(samples, transform=transform)
                if transform and samples.is_lazy:
                    splits[name] = as_lazy_as_possible(splits[name])
        return splits

    def _open(self, split: str, node: Node, collate: Any) -> DatasetSamples:
        key, stream = split.replace("/", "."), None
        if key == "train" and (sources := named_nodes(self.data, key)):
            dataset = Mixture({n: _checked_dataset(sources[n], f"train.{n}") for n in sources})
        elif isinstance(dataset := _checked_dataset(node, key), IterableDataset):
            dataset, stream = open_stream(self.settings, node, key, dataset)
        samples = self.samples_of(dataset, collate=collate, transform=self.transform_for(split))
        return replace(samples, salt=number_of(split), seed=self.settings.seed, stream=stream)

    def _outputs(
        self, splits: dict[str, DatasetSamples], targets: Any, ends_with_targets: bool
    ) -> tuple[list[str] | None, int | None]:
        """The names of the classes, if the targets are classes, and the number of outputs."""
        samples, count = next(iter(splits.values())), self.data.num_classes
        kind, names = task_kind(self.settings.task), _class_names(samples)
        if not isinstance(targets, Tensor) or kind in ("causal_lm", "model_loss"):
            return None, count or (len(names) if names else None)
        if targets.is_floating_point() or kind in ("binary", "regression"):
            return (names if kind == "binary" else None), count or math.prod(targets.shape[1:])
        classifies = kind == "classification" or (kind == "auto" and ends_with_targets)
        ignored = self.settings.task.get("ignore_index", IGNORED)
        if self.known and self.known.classes:
            names = self.known.classes
        elif names is None or count not in (None, len(names)):
            is_countable = not samples.stream and len(samples) <= _MAX_SCANNED_TARGETS
            if not count and (classifies or (ends_with_targets and is_countable)):
                count = self._count_classes(samples, ignored, is_needed=classifies)
            names = [str(number) for number in range(count)] if count else None
        if not names:
            return names, None
        are_named = names != [str(number) for number in range(len(names))]
        for name, other in with_sources_apart(splits).items():
            if are_named and _class_names(other) not in (None, names):
                raise UserError(
                    f"data.{name.replace('/', '.')} has other classes than data.train.\nGive both "
                    "the same list; for folders of images, data=image_folder does that."
                )
        if classifies:
            self._check_labels(len(names), ignored)
        return names, len(names)

    def _count_classes(self, samples: DatasetSamples, ignored: int, is_needed: bool) -> int | None:
        if samples.stream or len(samples) > _MAX_SCANNED_TARGETS:
            what = "a stream" if samples.stream else f"over {_MAX_SCANNED_TARGETS:,} samples"
            raise UserError(
                f"the classes of {what} cannot be counted.\nSet data.num_classes, or give the "
                "dataset a `classes` list. If the targets are amounts, use task=regression."
            )
        labels, trainer = set[int](), self.settings.trainer
        size = min(trainer.micro_batch_size or trainer.batch_size, 64)  # No more may be stackable.
        for targets in map(self._targets_of, samples.scan(np.arange(len(samples)), size)):
            labels |= set(targets.long().unique().tolist()) - {ignored}
        *_, below, highest = [0, 0, *sorted(labels)]
        is_void = highest == 255 and below < 250 and targets[0].numel() > 1  # In a mask.
        if is_needed and (is_void or highest > min(2 * below + 100, _HIGHEST_CLASS)):
            raise UserError(
                f"the label {highest} lies far above all others, or is too large.\nIf it marks no "
                f"class, use task=classification +task.ignore_index={highest}. If it is one, set "
                f"data.num_classes={highest + 1}. For amounts, use task=regression."
            )
        return highest + 1 if highest <= _HIGHEST_CLASS else None

    def _check_labels(self, classes: int, ignored: int) -> None:
        for name, batches in self._spaced.items():
            labels = {int(n) for batch in batches for n in self._targets_of(batch).long().unique()}
            if stray := [label for label in sorted(labels - {ignored}) if not 0 <= label < classes]:
                raise UserError(
                    f"data.{name.replace('/', '.')} has the label {stray[0]}, and classes run from "
                    f"0 to {classes - 1}.\nNumber them from 0, and check data.num_classes. If the "
                    "label marks what does not count, use task=classification +task.ignore_index="
                    f"{stray[0]}. If the targets are no classes, use task=regression."
                )

    def _refuse_yes_or_no_floats(self, samples: DatasetSamples) -> None:
        """task=auto would take them for a regression's."""
        values, nbytes = set[float](), 0
        # A few samples of a regression may well be all 0, so more are read while that holds.
        with closing(peek_lazily(samples, places_to_read(len(samples))[:, None])) as more:
            for batch in itertools.chain(self._spaced["train"], more):
                targets = self._targets_of(batch)
                if not isinstance(targets, Tensor) or not targets.is_floating_point():
                    return
                values.update(targets.unique()[:3].tolist())
                nbytes += sum(tensor.nbytes for tensor in tensors_in(batch))
                if not values <= {0, 1} or nbytes > MAX_READ_BYTES:
                    break
        if values == {0, 1}:
            raise UserError(
                "the targets are floats that are all 0 or 1, so task=auto cannot tell what they "
                "mean.\nUse task=binary for yes-or-no labels, task=classification for one-hot "
                "classes, or task=regression."
            )


def as_lazy_as_possible(samples: DatasetSamples) -> DatasetSamples:
    """Lazy, if a few samples come out the same that way, or can be batched only that way.

    Watching misses code that looks at a generator without moving it, as torch.initial_seed does.
    """
    (is_lazy,) = looks_at(samples, _may_be_lazy)
    return replace(samples, is_lazy=is_lazy)


def _may_be_lazy(samples: DatasetSamples) -> bool:
    places = spaced_places(len(samples), _COMPARED_SAMPLES)

    def digest_if(is_lazy: bool) -> str | None:
        try:
            return digest(peek(replace(samples, is_lazy=is_lazy), [places]))
        except Exception:  # Perhaps they fit in no one batch. A real fault shows in training.
            return None

    lazily = digest_if(True)
    return lazily is not None and digest_if(False) in (lazily, None)


def draws_at_random(splits: Splits, info: DataInfo) -> bool:
    """A longer look, for a generator that anyrank cannot seed and that rarely changes a sample."""
    for name, samples in with_sources_apart(splits).items():
        before = (info.checksums or {}).get(f"{name}: samples")
        if before and isinstance(samples, DatasetSamples):
            again = CustomDatasets.survey(name, samples, info).checksums["samples"]
            if again != before or len(set(map(digest, _read_spaced(samples, 10)))) > 1:
                return True
    return False


def _checked_dataset(node: Node, key: str) -> Any:
    if isinstance(dataset := build_dataset(node, key), IterableDataset):
        if not key.startswith("train."):
            return dataset
        raise UserError(
            f"data.{key} is a stream, and a mixture takes map-style datasets only.\nMix streams "
            "in one of your own, as datasets.interleave_datasets does, and name it in data.train."
        )
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UserError(
            f"data.{key} ({node['_target_']}) has no samples.\nGive it __getitem__ and a __len__ "
            "above 0, or make it a subclass of torch's IterableDataset."
        )
    return dataset


def _read_spaced(samples: DatasetSamples, times: int) -> list[list[Any]]:
    """The same evenly spaced samples, read several times by one reader under the same seeds."""
    places = spaced_places(len(samples), _FINGERPRINTED_SAMPLES)
    read = peek(samples, [[place] for place in places] * times)
    return [read[start : start + len(places)] for start in range(0, len(read), len(places))]


def _compares_outputs(task: Node) -> bool:
    """A user's Task, or a model that returns its loss, decides what a sample's parts mean."""
    if (kind := task_kind(task)) != "custom":
        return kind in ("auto", "classification", "binary", "regression")
    if inspect.isclass(target := locate(task, "task")):  # It is a loss, unless it is a Task.
        return not (hasattr(target, "step") and hasattr(target, "combine"))
    return awaits_an_argument(target, task)


def _shape_and_dtype(inputs: Tensor) -> dict[str, Any]:
    return {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}


def _class_names(samples: Any) -> list[str] | None:
    names = getattr(samples.dataset, "classes", None)
    return list(map(str, names)) if isinstance(names, list | tuple) else None

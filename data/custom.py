"""Building a user's datasets, and learning from a few samples what the model and the task need."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, keeping_generators
from ..general_util.tensors import digest, tensors_in
from ..trainer.config.data_nodes import held_out_nodes, named_nodes
from ..trainer.config.schema import Node, Settings, TrainerSettings
from ..trainer.config.targets import locate
from ..trainer.config.task_kinds import task_kind
from ..trainer.tasks.task import Task
from .batch import IGNORED, has_several_inputs, is_pair, targets_of
from .mixture import Mixture, with_sources_apart
from .nodes import build_dataset, number_of
from .samples import AllIndices, DatasetSamples, Samples
from .source import Source, awaits_an_argument, callable_for
from .splits import DataInfo, Splits
from .streams.lane import StreamSource
from .streams.source import open_stream
from .survey import MAX_READ_BYTES, Survey, places_to_read, survey_dataset

# Samples such as (a, b, target), which a task of outputs and targets gives to model(a, b).


Batches = dict[str, list[Any]]


def as_pairs(
    task: Node, splits: dict[str, DatasetSamples], batches: Batches
) -> tuple[dict[str, DatasetSamples], Batches, list[Node] | None]:
    """The splits and their batches as ((a, b), target), for looking at the targets.

    Also `DataInfo.several_inputs`. Samples of any other form come back as they are.
    """
    first = next(iter(batches.values()))[0]
    if not has_several_inputs(first) or not _compares_outputs(task):
        return splits, batches, None
    paired = {n: replace(own, collate=partial(_collated, own.collate)) for n, own in splits.items()}
    inputs = [
        {"shape": list(own.shape[1:]), "dtype": str(own.dtype).removeprefix("torch.")}
        for own in first[:-1]
        if isinstance(own, Tensor)
    ]
    seen = {name: list(map(_pair, own)) for name, own in batches.items()}
    return paired, seen, inputs if len(inputs) == len(first) - 1 else None


def _compares_outputs(task: Node) -> bool:
    """A Task of the user's, or a model with its own loss, gives the parts its own meaning."""
    if (kind := task_kind(task)) != "custom":
        return kind in ("auto", "classification", "binary", "regression")
    target = locate(task, "task")
    return (
        not issubclass(target, Task)
        if inspect.isclass(target)
        else awaits_an_argument(target, task)
    )


def _collated(collate: Callable[[list[Any]], Any] | None, samples: list[Any]) -> tuple[Any, Any]:
    if collate:
        return _pair(collate(samples))
    return None, default_collate([sample[-1] for sample in samples])


def _pair(batch: Any) -> tuple[Any, Any]:
    return tuple(batch[:-1]), batch[-1]


_MAX_SCANNED_TARGETS = 200_000
_FINGERPRINTED_SAMPLES, _COMPARED_SAMPLES = 32, 4


def peek(samples: Samples, places: Iterable[Sequence[int]], key: int = 0) -> list[Any]:
    """A micro-batch on the CPU for each list of places. One worker reads them, if there are any."""
    if isinstance(samples, DatasetSamples):
        samples = replace(samples, workers=min(samples.workers, 1))
    with keeping_generators():
        return list(samples.fetch([(torch.as_tensor(chosen), key) for chosen in places]))


def as_lazy_as_possible(samples: DatasetSamples) -> DatasetSamples:
    """Lazy, if a few samples come out the same that way, or can be batched only that way.

    Watching misses code that looks at a generator without moving it, as torch.initial_seed does.
    """
    places = _spaced_places(samples, _COMPARED_SAMPLES)

    def digest_if(is_lazy: bool) -> str | None:
        try:
            return digest(peek(replace(samples, is_lazy=is_lazy), [places]))
        except Exception:  # Perhaps they fit in no one batch. A real fault shows in training.
            return None

    lazily = digest_if(True)
    return replace(samples, is_lazy=lazily is not None and digest_if(False) in (lazily, None))


class OwnDatasets(Source):
    fingerprints_by_survey = True

    def load(self, known: DataInfo | None) -> tuple[Splits, DataInfo]:
        data = self.data
        nodes = {"train": data.train or {}, **held_out_nodes(data)}
        if not known and data.test_size and len(nodes) == 1:
            raise UserError(
                "data.test_size has no effect without data.test or data.val.\nTo hold a part of "
                "the training set out, use data.val_fraction."
            )
        if known and len(nodes) > 1 and not self.val_cut(nodes):
            del nodes["train"]
        collate = callable_for(data, "collate")
        splits: dict[str, DatasetSamples] = {}
        for name, node in nodes.items():
            dataset, stream = self._open(node, name.replace("/", "."))
            splits[name] = DatasetSamples(
                dataset,
                AllIndices(len(dataset)),
                data.num_workers,
                self.transform_for(name),
                collate,
                salt=number_of(name),
                seed=self.settings.seed,
                stream=stream,
            )
        readings = {name: _read_spaced(samples, 2) for name, samples in splits.items()}
        spaced = {name: own[0] for name, own in readings.items()}
        repeats = all(digest(first) == digest(second) for first, second in readings.values())
        repeats &= all(own.stream.repeats for own in splits.values() if own.stream)
        if repeats:  # A lazy reader may read a sample twice.
            splits = {name: as_lazy_as_possible(samples) for name, samples in splits.items()}
        paired, seen, several = as_pairs(self.settings.task, splits, spaced)
        first = next(iter(seen.values()))[0]
        inputs = first[0] if is_pair(first) else None
        shape, dtype = None, "float32"
        if isinstance(inputs, Tensor):
            shape, dtype = list(inputs.shape[1:]), str(inputs.dtype).removeprefix("torch.")
        classes, outputs = _outputs(self.settings, paired, seen, known)
        is_guessed = task_kind(self.settings.task) == "auto" and is_pair(first)
        if not known and is_guessed:
            _refuse_yes_or_no_floats(paired["train"], seen["train"])
        info = DataInfo(shape, outputs, classes, None, None, digest(spaced), dtype, repeats=repeats)
        return dict(splits), replace(info, several_inputs=several)

    def _open(self, node: Node, key: str) -> tuple[Any, StreamSource | None]:
        if key == "train" and (sources := named_nodes(self.data, key)):
            keys = {name: f"train.{name}" for name in sources}
            built = {name: build_dataset(sources[name], keys[name]) for name in sources}
            dataset = Mixture({n: _indexed(built[n], sources[n], keys[n]) for n in sources})
        else:
            dataset = build_dataset(node, key)
        if isinstance(dataset, IterableDataset):
            return open_stream(self.settings, node, key, dataset)
        if key == "train" and self.data.lanes:
            raise UserError(
                "data.lanes has no effect unless data.train is a stream.\nLeave it out."
            )
        return _indexed(dataset, node, key), None

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        return _survey_split(split, samples, info.repeats)

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        for name, samples in splits.items():
            # A val split that was cut out still has the training set's transform.
            if (transform := self.transform_for(name)) is not samples.transform:
                splits[name] = replace(samples, transform=transform)
                if transform and samples.is_lazy:
                    splits[name] = as_lazy_as_possible(splits[name])
        return splits


def _indexed(dataset: Any, node: Node, key: str) -> Any:
    if isinstance(dataset, IterableDataset):
        raise UserError(
            f"data.{key} is a stream, and a mixture takes map-style datasets only.\nMix streams "
            "in one of your own, as datasets.interleave_datasets does, and name it in data.train."
        )
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UserError(
            f"data.{key} is neither a map-style dataset nor a stream.\nGive it __len__ and "
            "__getitem__, or make it a subclass of torch's IterableDataset."
        )
    if len(dataset) == 0:
        raise UserError(f"data.{key} ({node['_target_']}) has no samples.")
    return dataset


def _spaced_places(samples: Samples, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(samples) - 1, count).astype(np.int64)).tolist()


def _read_spaced(samples: Samples, times: int) -> list[list[Any]]:
    """The same evenly spaced samples, read several times by one reader under the same seeds."""
    places = _spaced_places(samples, _FINGERPRINTED_SAMPLES)
    read = peek(samples, [[place] for place in places] * times)
    return [read[start : start + len(places)] for start in range(0, len(read), len(places))]


def _survey_split(name: str, samples: DatasetSamples, repeats: bool) -> Survey:
    # Under one key, splits that make their samples at random would make the same ones.
    return survey_dataset(samples, derive(0, Stream.SPLIT, number_of(name), 0), repeats)


def draws_at_random(splits: Splits, info: DataInfo) -> bool:
    """A longer look, for a generator that anyrank cannot seed and that rarely changes a sample."""
    for name, samples in with_sources_apart(splits).items():
        before = (info.checksums or {}).get(f"{name}: samples")
        if before and isinstance(samples, DatasetSamples):
            if len(set(map(digest, _read_spaced(samples, 10)))) > 1:
                return True
            if _survey_split(name, samples, True).checksums["samples"] != before:
                return True
    return False


def _refuse_yes_or_no_floats(samples: DatasetSamples, spaced: list[Any]) -> None:
    """task=auto would take them for a regression's."""
    places = torch.from_numpy(places_to_read(len(samples)))
    values: set[float] = set()
    nbytes = 0
    # A few samples of a regression may well be all 0, so more are read while that holds.
    with keeping_generators(), closing(samples.fetch((p, 0) for p in places.split(1))) as more:
        for batch in itertools.chain(spaced, more):
            targets = targets_of(batch)
            if not isinstance(targets, Tensor) or not targets.is_floating_point():
                return
            values.update(targets.unique()[:3].tolist())
            nbytes += sum(tensor.nbytes for tensor in tensors_in(batch))
            if not values <= {0, 1} or nbytes > MAX_READ_BYTES:
                break
    if values == {0, 1}:
        raise UserError(
            "the targets are floats that are all 0 or 1, so task=auto cannot tell what they mean.\n"
            "Use task=binary for yes-or-no labels, task=classification for one-hot classes, or "
            "task=regression."
        )


def _outputs(
    settings: Settings,
    splits: dict[str, DatasetSamples],
    spaced: dict[str, list[Any]],
    known: DataInfo | None,
) -> tuple[list[str] | None, int | None]:
    """The names of the classes, if the targets are classes, and the number of outputs."""
    samples, batch = next(iter(splits.values())), next(iter(spaced.values()))[0]
    targets, count, kind = targets_of(batch), settings.data.num_classes, task_kind(settings.task)
    names = getattr(samples.dataset, "classes", None)
    names = [str(name) for name in names] if isinstance(names, list | tuple) else None
    if not isinstance(targets, Tensor) or kind in ("causal_lm", "model_loss"):
        return None, count or (len(names) if names else None)
    if targets.is_floating_point() or kind in ("binary", "regression"):
        outputs = count or math.prod(targets.shape[1:])
        return (names if kind == "binary" else None), outputs
    classifies = kind == "classification" or (kind == "auto" and is_pair(batch))
    ignored = settings.task.get("ignore_index", IGNORED)
    if known and known.classes:
        names = known.classes
    elif names is None or count not in (None, len(names)):
        if classifies or (is_pair(batch) and len(samples) <= _MAX_SCANNED_TARGETS):
            count = count or _count_classes(samples, ignored, classifies, settings.trainer)
        names = [str(number) for number in range(count)] if count else None
    if names:
        _check_class_names(with_sources_apart(splits), names)
    if names and classifies:
        _check_labels(spaced, len(names), ignored)
    return names, len(names) if names else None


def _count_classes(
    samples: DatasetSamples,
    ignored: int,
    is_needed: bool,
    trainer: TrainerSettings,
) -> int | None:
    if samples.stream and not is_needed:
        return None
    if samples.stream:
        raise UserError(
            "the classes of a stream cannot be counted.\nSet data.num_classes, or give it a "
            "`classes` list. If the targets are amounts, use task=regression."
        )
    if len(samples) > _MAX_SCANNED_TARGETS:
        raise UserError(
            f"the dataset is too large to count its classes (over {_MAX_SCANNED_TARGETS:,} "
            "samples).\nSet data.num_classes, or give it a `classes` list."
        )
    labels: set[int] = set()
    size = min(trainer.micro_batch_size or trainer.batch_size, 64)  # No more may be stackable.
    for batch in samples.fetch((places, 0) for places in torch.arange(len(samples)).split(size)):
        labels.update(targets_of(batch).long().unique().tolist())
        if max(labels, default=0) >= 10**6:
            if not is_needed:
                return None
            raise UserError(
                f"whole-number targets are taken for classes, and these reach {max(labels):,}.\n"
                "Use task=regression, or set data.num_classes."
            )
    labels -= {ignored}
    highest = max(labels, default=0)
    below = max(labels - {highest}, default=0)
    is_void = highest == 255 and below < 250 and targets_of(batch)[0].numel() > 1  # In a mask.
    if is_needed and (is_void or highest > 2 * below + 100):
        raise UserError(
            f"the label {highest} lies far above all others, which end at {below}.\nIf it marks "
            f"what does not count, use task=classification +task.ignore_index={highest}. If it is "
            f"a class, set data.num_classes={highest + 1}. For amounts, use task=regression."
        )
    return highest + 1


def _check_class_names(splits: Mapping[str, Any], classes: list[str]) -> None:
    are_named = classes != [str(number) for number in range(len(classes))]
    for name, samples in splits.items():
        own = getattr(samples.dataset, "classes", None)
        if are_named and isinstance(own, list | tuple) and list(map(str, own)) != classes:
            raise UserError(
                f"data.{name.replace('/', '.')} has other classes than data.train, so their "
                "numbers differ.\n"
                "Give both the same list; for folders of images, data=image_folder does that."
            )


def _check_labels(spaced: dict[str, list[Any]], classes: int, ignored: int) -> None:
    for name, batches in spaced.items():
        labels = {int(n) for batch in batches for n in targets_of(batch).long().unique()}
        if stray := [label for label in sorted(labels - {ignored}) if not 0 <= label < classes]:
            raise UserError(
                f"data.{name.replace('/', '.')} has the label {stray[0]}, and classes run from 0 "
                f"to {classes - 1}.\n"
                "Number them from 0, and check data.num_classes. If the label marks what does not "
                f"count, use task=classification +task.ignore_index={stray[0]}. If the targets are "
                "no classes, use task=regression."
            )

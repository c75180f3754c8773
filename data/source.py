"""What a data source does, and building the user's objects for one.

trainer/config/data_sources.py is the registry of the sources.
"""

import inspect
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..general_util import UserError
from ..general_util.accelerator import CPU
from ..general_util.seeding import Stream, derive
from ..trainer.config import DataSettings, Node, Settings, build, locate
from ..trainer.config.targets import offers_taken, parameters_of
from .hash_samples import Survey
from .held_out import (
    Fold,
    Labels,
    TrainedSamples,
    find_copies,
    held_out_rows,
    refuse_known_future,
    rows_by_time,
)
from .read_samples import AllIndices, DatasetSamples
from .splits import DataInfo, Splits


@dataclass
class Source(ABC):
    """`load_data` calls `load`, cuts the splits, and then calls `survey` and `prepare`."""

    settings: Settings
    known: DataInfo | None
    """Of a stored run that is evaluated, whose classes and image size then hold."""
    earlier: DataInfo | None
    """`known`, or else that of a run which goes on, and keeps its splits."""
    initial: DataInfo | None = None
    """Of the run that `init_from` names."""
    trained: TrainedSamples = field(default_factory=TrainedSamples)
    """What the weights were trained on so far. `load_data` adds the splits."""
    date: str | None = None
    """The day that a new run takes for today, if its sweep has fixed one."""
    is_other: bool = False
    """Whether a stored run is evaluated on another folder or file than its own."""
    fingerprints_by_survey = True
    """Whether `load` sees too little of the data for its own fingerprint to be the run's."""
    labels = Labels()
    """Of the whole training set, if `load` knows them."""
    is_stratified = False

    def __post_init__(self) -> None:
        self.data, self.notes = self.settings.data, list[str]()
        self.cuts_by_content = not self.earlier or self.earlier.cuts_by_content
        self.transform = callable_for(self.data, "transform")
        self.eval_transform = callable_for(self.data, "eval_transform")

    @abstractmethod
    def load(self) -> tuple[Splits, DataInfo]:
        """The whole splits."""

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey | None:
        """The hashes of a split, to notice a change or an overlap. None if it needs none."""
        return None

    def prepare(self, splits: dict[str, Any], uncut: Splits, info: DataInfo) -> Splits:
        """The cut splits as they are to be read, each with its transform."""
        return splits

    def val_cut(self, names: Collection[str]) -> float | Fold | None:
        """What to hold out of the training set, where the data has these splits.

        A source that must cut in `load`, as to fit on the training rows, gives this to `cut_val`
        there, and sets `val_is_cut_out` in its description. `load_data` then cuts no val.
        """
        data = self.data
        if data.val_fraction is not None:
            return data.val_fraction
        if data.folds:
            return Fold(data.fold or 0, data.folds)
        return data.source.default_val_fraction if list(names) == ["train"] else None

    def labels_of(self, samples: Any) -> Labels:
        """Of a part of the training set."""
        return self.labels.at(samples.indices)

    def cut_val(self, cut: float | Fold, survey: Survey, labels: Labels) -> list[np.ndarray]:
        """The places of the training samples and of the val samples in the surveyed set."""
        copies = find_copies(survey, self.trained.inherited) if self.cuts_by_content else None
        if labels.times is not None:
            train, val = map(np.flatnonzero, rows_by_time(cut, labels, copies))
            if self.trained.refuses and not self.earlier:
                refuse_known_future(survey, self.trained.inherited, labels.times, train, val)
            self.notes.append(
                f"By data.time, val is {len(val):,} samples that follow the {len(train):,} trained"
                f" ones. Left out are {survey.size - len(train) - len(val):,} that are later "
                "still, or have a group or a copy in training, that of init_from included."
            )
            return [train, val]
        classes = labels.strata() if self.stratifies(survey.size) else None
        self.is_stratified = classes is not None
        is_val = held_out_rows(survey.size, cut, labels.groups, copies, classes)
        return [np.flatnonzero(~is_val), np.flatnonzero(is_val)]

    def stratifies(self, count: int) -> bool:
        """Unless it is asked for, weights keep the kind of cut that they had on these samples."""
        if self.data.stratify is not None:
            return self.data.stratify
        sizes = (self.initial and self.initial.val_is_cut_out and self.initial.sizes) or {}
        is_same_set = sizes.get("train", 0) + sizes.get("val", 0) == count
        before = self.earlier or (self.initial if is_same_set else None)
        return before.is_stratified if before and before.val_is_cut_out else True

    def samples_of(self, dataset: Any, **options: Any) -> DatasetSamples:
        return DatasetSamples(dataset, AllIndices(len(dataset)), self.data.num_workers, **options)

    def transform_for(self, split: str) -> Callable[..., Any] | None:
        return self.transform if split == "train" else self.eval_transform


def callable_for(settings: DataSettings, key: str, **offered: Any) -> Callable[..., Any] | None:
    """A function with the node's arguments bound, or what a class or a factory builds from them."""
    node, name = getattr(settings, key) or {}, f"data.{key}"
    if not node.get("_target_"):
        if len(node) > 1:
            raise UserError(f"{name} has arguments but no _target_.\nSet {name}._target_.")
        return None
    CPU.seed_everything(derive(0, Stream.SPLIT))
    target = locate(node, name)
    if not inspect.isclass(target) and awaits_an_argument(target, node):
        return build({**node, "_partial_": True}, name)
    if not callable(built := build(node, name, **offered)):
        raise UserError(f"{name}._target_={node['_target_']} gives nothing that can be called.")
    return built


def awaits_an_argument(function: Callable[..., Any], node: Node) -> bool:
    """A factory, such as timm's create_transform, can be called with the node's arguments alone."""
    parameters = parameters_of(function).values()
    if inspect.isbuiltin(function) or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return not node.get("_args_")
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return any(name not in node for name in required[len(node.get("_args_", ())) :])


def number_of(name: str) -> int:
    """Keeps the draws of one split or source apart from those of the others."""
    return zlib.crc32(name.replace(".", "/").encode()) if set(name) & set("./") else len(name)


def takes_lanes(node: Node, key: str) -> bool:
    return len(offers_taken(node, f"data.{key}", {"lane": 0, "lanes": 1})) == 2


def build_dataset(node: Node, key: str, lane: int = 0, lanes: int = 1) -> Any:
    """`key` is the node's under `data`, such as train or val.wiki."""
    offered = {"lane": lane, "lanes": lanes} if takes_lanes(node, key) else {}
    # A dataset that makes or splits its samples at random must do so alike everywhere.
    CPU.seed_everything(derive(0, Stream.SPLIT, number_of(key)))
    return build(node, f"data.{key}", **offered)

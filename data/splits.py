"""The train, val and test splits, and the description of them that a run stores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, permutation
from .folds import Fold
from .samples import Samples, stream_of

Splits = dict[str, Samples]
_READ = (": spaced", ": samples")


@dataclass(frozen=True)
class DataInfo:
    """All that building the model, and predicting with it, need to know of the data."""

    input_shape: list[int] | None
    num_outputs: int | None
    classes: list[str] | None
    """None where the targets are not classes."""
    mean: list[float] | None
    std: list[float] | None
    """Both None unless the inputs are pixels, which anyrank can normalise."""
    fingerprint: str
    """Empty where it is not known yet, as in a fork onto other data."""
    input_dtype: str = "float32"
    sizes: dict[str, int] | None = None
    """By split. It is 0 for a stream that does not say."""
    repeats: bool = True
    """False if reading a sample twice gives two results. Its fingerprint then says nothing."""
    shortens_at_random: bool = True
    """Whether data.train_size and data.test_size draw from a user's data, or take its start."""
    val_is_cut_out: bool = False
    """Whether val is a part of the source's training set."""
    cuts_by_content: bool = True
    """Whether that cut keeps copies together, and avoids what the starting weights have seen."""
    checksums: dict[str, str] | None = None
    """The fingerprint's parts, as "SPLIT: what"."""
    overlap: dict[str, Any] | None = None
    """For each held-out split, how much of it is in the training set."""
    table: dict[str, Any] | None = None
    """How a table's columns become inputs and targets: an `Encoding` of data/tables."""
    text: dict[str, Any] | None = None
    """For text and tokens: the task that the rows are for, and facts of the tokenizer."""
    notes: list[str] | None = None
    """What the source has to say in the log."""
    several_inputs: list[dict[str, Any]] | None = None
    """The shape and dtype of each input, for samples such as (a, b, target)."""

    def may_equal(self, other: "DataInfo") -> bool:
        if self.classes and other.classes and self.classes != other.classes:
            return False
        if self.sizes and other.sizes and self.sizes != other.sizes:
            return False
        return not self.changed_parts(other)

    def changed_parts(self, other: "DataInfo") -> set[str]:
        """The splits whose content differs. "all" stands for a checksum over all splits."""
        if not (self.fingerprint and other.fingerprint):
            return set()
        own, theirs = (
            info.checksums or {"all: spaced": info.fingerprint} for info in (self, other)
        )
        names = own.keys() & theirs.keys()
        if not (self.repeats and other.repeats):
            names = {name for name in names if not name.endswith(_READ)}
        return {name.partition(":")[0] for name in names if own[name] != theirs[name]}


def cut_splits(
    splits: Splits,
    train_size: int | None,
    test_size: int | None,
    val: float | Fold | None,
    val_rows: Callable[[float | Fold, Samples], np.ndarray],
    at_random: bool = False,
) -> Splits:
    """Shorten the splits, and hold a fraction or a fold of the training set out as `val`.

    `val_rows` says which of the training samples those are.
    `at_random` is for data that may be sorted, where the first samples would be of one class.
    """
    splits = dict(splits)
    shortened = names_of("test", splits) or names_of("val", splits)
    for name, size in (("train", train_size), *((name, test_size) for name in shortened)):
        if name in splits and size and stream_of(splits[name]):
            key = "train_size" if name == "train" else "test_size"
            other = "max_steps" if name == "train" else "max_eval_batches"
            raise UserError(f"data.{key} cannot shorten a stream.\nUse trainer.{other}.")
        if name in splits and size and size < (count := len(splits[name])):
            places = np.arange(size)
            if at_random:
                places = np.sort(permutation(derive(0, Stream.SPLIT, 1), count, 0, size))
            splits[name] = splits[name].subset(places)
    if val and "train" in splits:
        key = "data.folds" if isinstance(val, Fold) else "data.val_fraction"
        if stream_of(splits["train"]):
            raise UserError(f"{key} cannot cut a stream.\nName held-out data in data.val._target_.")
        if names_of("val", splits):
            raise UserError(f"this data has a val split of its own.\nLeave {key} out.")
        whole = splits["train"]
        is_val = val_rows(val, whole)
        splits["val"] = whole.subset(np.flatnonzero(is_val))
        splits["train"] = whole.subset(np.flatnonzero(~is_val))
    kinds = ("train", "val", "test")
    return {name: splits[name] for kind in kinds for name in names_of(kind, splits)}


def names_of(kind: str, names: Iterable[str]) -> list[str]:
    """The splits of a kind: val, or val/NAME for each of several."""
    return [name for name in names if name.partition("/")[0] == kind]

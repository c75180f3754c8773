"""The train, val and test splits, and the description of them that a run stores."""

from dataclasses import dataclass

import numpy as np

from ..general_util.errors import UserError
from ..general_util.seeding import Stream, derive, permutation
from .samples import Samples

Splits = dict[str, Samples]
_DEFAULT_VAL_FRACTION = 0.1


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
    repeats: bool = True
    """False if reading a sample twice gives two results. Its fingerprint then says nothing."""

    def may_equal(self, other: "DataInfo") -> bool:
        if self.classes and other.classes and self.classes != other.classes:
            return False
        if self.sizes and other.sizes and self.sizes != other.sizes:
            return False
        is_comparable = self.repeats and other.repeats and self.fingerprint and other.fingerprint
        return self.fingerprint == other.fingerprint or not is_comparable


def cut_splits(
    splits: Splits, train_size: int | None, test_size: int | None, fraction: float | None
) -> Splits:
    """Shorten the splits, and hold `fraction` of the training set out for validation."""
    splits = dict(splits)
    held_out = "test" if "test" in splits else "val"
    for name, size in (("train", train_size), (held_out, test_size)):
        if name in splits and size and size < len(splits[name]):
            splits[name] = splits[name].subset(np.arange(size))
    if fraction is None and len(splits) == 1 and "train" in splits:
        fraction = _DEFAULT_VAL_FRACTION
    if fraction and "train" in splits:
        count = len(splits["train"])
        if "val" in splits:
            raise UserError("this data has a val split of its own.\nLeave data.val_fraction out.")
        if (size := max(round(count * fraction), 1)) >= count:
            raise UserError(
                f"data.val_fraction={fraction} leaves none of the {count} samples to train on."
            )
        # The same for every seed, so that the runs of a sweep are judged on the same samples.
        order, whole = permutation(derive(0, Stream.SPLIT), count), splits["train"]
        splits["val"] = whole.subset(np.sort(order[:size]))
        splits["train"] = whole.subset(np.sort(order[size:]))
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}

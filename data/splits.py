"""The train, val and test splits, and the description of them that a run stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..trainer.runs import Record
from ..trainer.runs.pinning import data_checksums
from .read_samples import Samples

Splits = dict[str, Samples]


@dataclass(frozen=True)
class DataInfo:
    """All that building the model, and predicting with it, need to know of the data."""

    input_shape: list[int] | None = None
    num_outputs: int | None = None
    classes: list[str] | None = None
    """None where the targets are not classes."""
    mean: list[float] | None = None
    std: list[float] | None = None
    """Both None unless the inputs are pixels, which anyrank can normalise."""
    fingerprint: str = ""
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
    is_stratified: bool = False
    """Whether the cut of val keeps the classes' shares."""
    positive: int | None = None
    """Of two classes, the place of the one that metrics such as f1 are for."""
    class_counts: list[int] | None = None
    """The training samples of each class, where the source knows its labels."""
    target_means: list[float] | None = None
    """Likewise, for amounts or several labels: each target's mean, as the model learns it."""
    labels: dict[str, Any] | None = None
    """For images or text with a table's labels: an `Encoding` that has no inputs."""
    timm_config: dict[str, Any] | None = None
    """The config.json of model=timm's folder, so that the run does not need that folder again."""
    fitting: dict[str, Any] | None = None
    """The arguments of `decode_image` that turn an image file into the input's pixels."""

    @property
    def encoding(self) -> dict[str, Any] | None:
        """The `Encoding` whose `task` and `targets` say what the model's outputs mean."""
        return self.table or self.labels

    @classmethod
    def of(cls, record: Record | None) -> "DataInfo | None":
        return cls(**record.data) if record and record.data else None

    def may_equal(self, other: "DataInfo") -> bool:
        pairs = (self.classes, other.classes), (self.sizes, other.sizes)
        return not (any(a and b and a != b for a, b in pairs) or self.changed_parts(other))

    def changed_parts(self, other: "DataInfo") -> set[str]:
        """The splits whose content differs. "all" stands for a checksum over all splits."""
        ours, theirs = data_checksums(vars(self)), data_checksums(vars(other))
        return {n.partition(":")[0] for n in ours.keys() & theirs.keys() if ours[n] != theirs[n]}


def names_of(kind: str, names: Iterable[str]) -> list[str]:
    """The splits of a kind: val, or val/NAME for each of several."""
    return [name for name in names if name.partition("/")[0] == kind]

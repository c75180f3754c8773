"""The keys of metrics.jsonl, such as val/loss, val/ema_loss, or val/NAME/loss for a named set."""

import re
from typing import NamedTuple

_EMA_MARK = re.compile(r"(?<![^/])ema_")


class MetricKey(NamedTuple):
    split: str
    """train, val or test. In any other key, it is whatever precedes the first slash."""
    name: str
    """All the rest: a task's own names may have slashes too."""

    @classmethod
    def parse(cls, key: str) -> "MetricKey":
        split, _, name = key.partition("/")
        return cls(split, name)

    @property
    def is_held_out(self) -> bool:
        return self.split in ("val", "test") and bool(self.name)

    @property
    def is_measured(self) -> bool:
        """Whether it says how well the model does, unlike a rate or a speed."""
        return self.is_held_out or (self.split == "train" and bool(self.name))

    @property
    def is_ema(self) -> bool:
        return self.is_held_out and bool(_EMA_MARK.search(self.name))

    @property
    def name_without_ema(self) -> str:
        return _EMA_MARK.sub("", self.name, count=1) if self.is_held_out else self.name

    @property
    def is_count(self) -> bool:
        """The number of samples that were evaluated, or what training has taken. It is no score."""
        owner, _, last = self.name_without_ema.rpartition("/")
        is_given = last == ("samples" if owner else "tokens")
        return last == "count" or (self.split == "train" and is_given)


def held_out_key(set_name: str, value_name: str, is_ema: bool = False) -> str:
    """`set_name` is val or test, or val/NAME for one of several."""
    return f"{set_name}/{'ema_' if is_ema else ''}{value_name}"

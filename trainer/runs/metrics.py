"""What a run logs: the keys of its metrics, and its pictures. Imports no torch."""

import math
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ...general_util import UserError

IMAGES = "images"
CLASS_METRICS = ("auroc", "f1", "balanced_acc", "ap")
BUILT_IN_METRICS = (*CLASS_METRICS, "r2")
_PART = r"\w[\w.\- ]*"
_PICTURE_NAME = re.compile(rf"(?=.{{1,60}}$){_PART}(/{_PART})*")
_LOWER = re.compile(r".*(loss|error)|losses|errors?|err|r?mse|mae|perplexity")
_HIGHER = re.compile(r"acc|accuracy|f1|auc|auroc|m?iou|precision|recall|match")
_EMA_MARK = re.compile(r"(?<![^/])ema_")


class MetricKey(NamedTuple):
    """Such as val/loss, val/ema_loss, or val/NAME/loss for a named set."""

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
    def last_name(self) -> str:
        """Without the name of a set or a phase, and the mark of the EMA."""
        return self.name_without_ema.rpartition("/")[2]

    @property
    def is_count(self) -> bool:
        """The number of samples that were evaluated, or what training has taken. It is no score."""
        owner, _, last = self.name_without_ema.rpartition("/")
        is_given = last == ("samples" if owner else "tokens")
        return last == "count" or (self.split == "train" and is_given)


def held_out_key(set_name: str, value_name: str, is_ema: bool = False) -> str:
    """`set_name` is val or test, or val/NAME for one of several."""
    return f"{set_name}/{'ema_' if is_ema else ''}{value_name}"


def mode_of(name: str) -> str | None:
    """Whether min or max is better. None for a name such as wer, or one that says both."""
    if name in BUILT_IN_METRICS:
        return "max"
    words = re.findall(r"[a-z]+1?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
    words += [word.removesuffix("1") for word in words]  # As in acc1.
    is_lower, is_higher = any(map(_LOWER.fullmatch, words)), any(map(_HIGHER.fullmatch, words))
    return None if is_lower == is_higher else "min" if is_lower else "max"


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None


class Picture(NamedTuple):
    step: int
    name: str

    def path_in(self, folder: Path) -> Path:
        return folder / IMAGES / self.name / f"step-{self.step}.png"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _PICTURE_NAME.fullmatch(name):
        raise UserError(
            f"run.log_image cannot name a folder {name!r}.\nUse up to 60 letters, digits, spaces "
            "and _ . - /, as in samples or val/worst."
        )


def pictures_in(folder: Path) -> list[Picture]:
    """By step. Links are passed over, since the run may be a stranger's."""
    found, root = [], folder / IMAGES
    for path in () if root.is_symlink() else root.rglob("*.png"):
        name = path.parent.relative_to(root).as_posix()
        step = re.fullmatch(r"step-(0|[1-9][0-9]{0,17})", path.stem)
        if step and _PICTURE_NAME.fullmatch(name) and path.is_file() and not path.is_symlink():
            found.append(Picture(int(step[1]), name))
    return sorted(found)


def copy_pictures(source: Path, folder: Path, last_step: int) -> None:
    for picture in pictures_in(source):
        if picture.step <= last_step:
            picture.path_in(folder).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(picture.path_in(source), picture.path_in(folder))

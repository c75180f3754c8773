"""The pictures that callbacks have logged: images/NAME/step-N.png in the run folder."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ...general_util.errors import UserError

IMAGES = "images"
_PART = r"\w[\w.\- ]*"
_NAME = re.compile(rf"(?=.{{1,60}}$){_PART}(/{_PART})*")
_FILE = re.compile(r"step-(\d{1,18})\.png")


class Picture(NamedTuple):
    step: int
    name: str

    def path_in(self, folder: Path) -> Path:
        return folder / IMAGES / self.name / f"step-{self.step}.png"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UserError(
            f"run.log_image cannot name a folder {name!r}.\nUse up to 60 letters, digits, spaces "
            "and _ . - /, as in samples or val/worst."
        )


def pictures_in(folder: Path) -> list[Picture]:
    """By step. Links are passed over, since the run may be a stranger's."""
    found, root = [], folder / IMAGES
    for place, _, files in () if root.is_symlink() else os.walk(root):
        name = Path(place).relative_to(root).as_posix()
        steps = [int(match[1]) for match in map(_FILE.fullmatch, files) if match]
        found += [Picture(step, name) for step in steps if _NAME.fullmatch(name)]
    paths = {picture: picture.path_in(folder) for picture in found}
    return sorted(own for own, path in paths.items() if path.is_file() and not path.is_symlink())


def copy_pictures(source: Path, folder: Path, last_step: int) -> None:
    for picture in pictures_in(source):
        if picture.step <= last_step:
            picture.path_in(folder).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(picture.path_in(source), picture.path_in(folder))

"""Checking a user's config folder for files that Hydra would silently lose or misread."""

import codecs
import os
import re
from pathlib import Path

from ...general_util.errors import UserError

BUILT_IN = Path(__file__).resolve().parents[2] / "conf"
_MAX_FILES = 20_000
_MAX_BYTES = 2**20


def config_files(folder: Path) -> list[Path]:
    found, seen = [], 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        seen += len(names)
        if seen > _MAX_FILES:
            raise UserError(
                f"the config folder {folder} holds over {_MAX_FILES:,} files.\n"
                "Give --config-dir a folder of configs alone."
            )
        found += [Path(parent, name) for name in names if name.lower().endswith((".yaml", ".yml"))]
    return sorted(path for path in found if not path.name.startswith(".") and path.is_file())


def check_user_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"the config folder {folder} does not exist.")
    if folder.resolve() == BUILT_IN:
        return
    for path in config_files(folder):
        if (BUILT_IN / path.relative_to(folder)).with_suffix(".yaml").exists():
            raise UserError(
                f"{path} has the name of a built-in config, which would win over it.\n"
                f"Rename it, such as to my_{path.stem}.yaml."
            )
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if problem := _problem(content):
            raise UserError(f"{path} {problem}")


def _problem(content: bytes) -> str | None:
    if len(content) > _MAX_BYTES:
        return "is over 1 MiB, too large for a config.\nMove it out of the config folder."
    if content.startswith(codecs.BOM_UTF8) and b"@package" in content[:512]:
        return (
            "starts with a byte-order mark, which hides its @package line from Hydra.\n"
            "Save it as UTF-8 without a BOM."
        )
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return "is not UTF-8 text.\nSave it as UTF-8."
    if re.search(r"^#\s*@package", text, re.M) and not re.match(r"\s*#\s*@", text):
        return "has lines above its @package line, which hide it from Hydra.\nMake it the first."
    return None

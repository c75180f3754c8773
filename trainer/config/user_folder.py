"""The user's config files and modules. A file is read only when Hydra asks for it."""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError

BUILT_IN = Path(__file__).resolve().parents[2] / "conf"


def read_config_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise UserError(
                f"{path} is over {max_bytes // 2**20} MiB, too large for a config.\n"
                "Keep large data in a file of its own, and give its path."
            )
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck its permissions.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from error


def package_of(text: str) -> str | None:
    """The @package among a file's opening comments. Hydra sees only one on the first line."""
    has_content = False
    for line in text.splitlines():
        if match := re.fullmatch(
            r"# *@package\s+(\S+)\s*(#.*)?", line if has_content else line.strip()
        ):
            if has_content:
                raise ValueError("its @package line comes after its first key")
            return match[1]
        has_content = has_content or not re.match(r"\s*(#|$)|---|%YAML", line)
    return None


def import_modules(names: Any) -> None:
    """What `imports` lists. An error inside a module keeps its traceback."""
    if names is None:
        return
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise UserError(f"imports must be a list, not {names!r}.\nWrite imports=[{names}]")
    for name in names:
        advice = "Write its name as in an import statement, and run from the folder that holds it."
        if not isinstance(name, str) or not name or name.startswith("."):
            raise UserError(f"imports: {name!r} is no module's name.\n{advice}")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UserError(f"imports: there is no module {name}.\n{advice}") from error

"""Which runs this account has made, or has said that it trusts. Imports no torch.

Nothing in a run folder can prove that, so the account keeps an empty file for each checksum that
it trusts: a run's config.yaml, and each attempt with its snapshot. These have no path in them, so
a run may be moved or copied. They are separate, so going on in a stranger's folder does not vouch
for the attempts that were there.
"""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...general_util.files import file_sha256, json_sha256
from ...general_util.user_code import is_users_module
from ..config.identity import is_within
from ..config.schema import Node
from .modules import file_in, names_code, values_in
from .project import SNAPSHOT_MANIFEST
from .run_folder import CONFIG, RECORD
from .stored_run import StoredRun


def _ledger() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "anyrank", "trusted")


def _checksum(path: Path) -> str | None:
    with suppress(OSError):
        return file_sha256(path) if path.is_file() else None
    return None


def _config_mark(folder: Path) -> Path:
    return _ledger() / json_sha256(["config", _checksum(folder / CONFIG)])


def _attempt_mark(folder: Path, attempt: Node) -> Path:
    """Over all of an attempt that says what to import. A manifest has its files' checksums."""
    manifest = folder / os.path.basename(str(attempt.get("code_dir"))) / SNAPSHOT_MANIFEST
    settings = json.loads(json.dumps(attempt.get("settings")))  # As run.json gives them back.
    return _ledger() / json_sha256([attempt.get("working_dir"), _checksum(manifest), settings])


def remember(folder: Path, attempts: list[Node]) -> None:
    """The folder's config and these attempts. Without a home to write in, the next command asks."""
    with suppress(OSError):
        _ledger().mkdir(mode=0o700, parents=True, exist_ok=True)
        for mark in (_config_mark(folder), *(_attempt_mark(folder, each) for each in attempts)):
            mark.touch()


def trusts_config(run: StoredRun) -> bool:
    return os.path.exists(_config_mark(run.path))


def trusts_attempt(run: StoredRun, attempt: Node) -> bool:
    return os.path.exists(_attempt_mark(run.path, attempt))


# What in a stranger's config would execute more than known code and the user's own.


# In these, the public classes and functions build or compute, and reach nothing outside.
_KNOWN = (
    "anyrank.models",
    "anyrank.trainer.tasks",
    "anyrank.trainer.optim",
    "anyrank.trainer.loggers.TensorBoard",
    "torch.nn",
    "torch.optim",
    "torch.utils.data",
    "torchvision.datasets",
    "torchvision.models",
    "torchvision.transforms",
)
_KNOWN_FUNCTIONS = ("anyrank.models", "torch.nn.functional", "torchvision.models")
# Shell commands for the batch script, and DeepSpeed's settings, which name files and services.
_ACTIVE_KEYS = ("dist.setup", "dist.sbatch", "engine.config", "engine.config_file")
# An interpolation, and the mark of a secret, bring in values from this account's environment.
_LOOKED_UP = ("${", "<secret ")


def unvetted(config: Node, run: Path, *, may_import: bool) -> Iterator[tuple[str, Any]]:
    """Each such key and its value. Without `may_import`, the user's modules are among them."""
    for key, value in values_in(config):
        is_active = is_within(key, *_ACTIVE_KEYS) or any(s in str(value) for s in _LOOKED_UP)
        if is_active or (names_code(key) and not _is_harmless(key, value, run, may_import)):
            yield key, value


def _is_harmless(key: str, name: Any, run: Path, may_import: bool) -> bool:
    parts = name.split(".") if isinstance(name, str) else [""]
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return isinstance(name, str) and name.startswith("__main__.") and _is_scripts(parts)
    if not key.endswith("._target_"):
        return may_import and _is_own(name, run)
    modules = [".".join(parts[:cut]) for cut in range(len(parts) - 1, 0, -1)]
    if is_within(name, *_KNOWN):
        return _is_known(_find(name, modules))
    if not (may_import and (own := [module for module in modules if _is_own(module, run)])):
        return False
    # A module also holds all that it has imported, as in net.os.system.
    found = _find(name, own[:1])
    return _is_own(str(getattr(found, "__module__", "")), run) or _is_known(found)


def _is_scripts(parts: list[str]) -> bool:
    """Defined in the script or notebook that opens the run."""
    found = vars(sys.modules["__main__"]).get(parts[1])
    return len(parts) == 2 and getattr(found, "__module__", None) == "__main__"


def _find(name: str, modules: list[str]) -> Any:
    for module in modules:
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not is_within(module, str(error.name)):
                raise
            continue
        for part in name.removeprefix(f"{module}.").split("."):
            found = getattr(found, part, None)
        return found
    return None


def _is_known(found: Any) -> bool:
    """By where it is defined, whatever name led to it."""
    name = f"{getattr(found, '__module__', '')}.{getattr(found, '__qualname__', '_')}"
    if not is_within(name, *_KNOWN) or name.rpartition(".")[2].startswith("_"):
        return False
    if not inspect.isclass(found):
        return is_within(name, *_KNOWN_FUNCTIONS) and "." not in found.__qualname__
    from torch import nn, optim
    from torch.utils.data import Dataset

    is_part = issubclass(found, nn.Module | optim.Optimizer | Dataset) and "datapipes" not in name
    return is_part or is_within(name, "anyrank", "torchvision.transforms")


def _is_own(module: str, run: Path) -> bool:
    """In the working directory, or in a folder that the user's program has put on its path.

    PYTHONPATH does not count, since clusters install other people's software through it.
    """
    if module in sys.modules:
        file = getattr(sys.modules[module], "__file__", None)
    elif module.partition(".")[0] in sys.stdlib_module_names:
        return False
    else:
        file = file_in(map(os.path.abspath, sys.path), module)
    if not file or not is_users_module(module, file):
        return False
    path, depth = Path(file), module.count(".") + (Path(file).name == "__init__.py")
    folders = [folder.resolve() for folder in path.parents[: depth + 1]]
    given = {Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p}
    if folders[-1] in given and not folders[-1].is_relative_to(Path.cwd()):
        return False
    # A downloaded run or sweep may lie in the working directory, and bring modules of its own.
    marks = (RECORD, SNAPSHOT_MANIFEST, "multirun.yaml")
    return not path.resolve().is_relative_to(run.resolve()) and not any(
        run.resolve().is_relative_to(folder) or any((folder / mark).exists() for mark in marks)
        for folder in folders[:-1]
    )

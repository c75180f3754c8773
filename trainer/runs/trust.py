"""Whether a stored run may execute what it names. Imports no torch.

Nothing in a run folder can prove who made it, so the account keeps an empty file for each checksum
that it trusts: a run's config.yaml, and each attempt with its snapshot. These have no path in them,
so a run may be moved or copied. They are separate, so going on in a stranger's folder does not
vouch for the attempts that were there.
"""

import inspect
import json
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ...general_util import UserError, file_sha256, json_sha256, printable
from ...general_util.user_code import users_file
from ..config import Node, is_within, leaves
from .project import SNAPSHOT_MANIFEST, names_code
from .run_folder import CONFIG, RECORD
from .stored_run import StoredRun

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
_MAX_LINE = 200


def remember(folder: Path, attempts: list[Node]) -> None:
    """The folder's config and these attempts. Without a home to write in, the next command asks."""
    with suppress(OSError):
        _ledger().mkdir(mode=0o700, parents=True, exist_ok=True)
        for attempt in (None, *attempts):
            _mark(folder, attempt).touch()


def trusts(run: StoredRun, attempt: Node | None = None) -> bool:
    """Whether this account has made, or has vouched for, an attempt or else the run's config."""
    return os.path.exists(_mark(run.path, attempt))


def require(
    run: StoredRun,
    config: Node,
    *,
    may_import: bool = False,
    replaced: Collection[str] = (),
    imported: Sequence[Node] = (),
    rerun: Sequence[Node] = (),
) -> None:
    """Refuses to build `config`, a part of a stranger's, if that executes more than known code.

    With `may_import`, the user's modules count as known. Overrides have `replaced` some keys.
    The snapshots of the attempts in `imported` will run, and so will the settings of `rerun`.
    """
    lines = [
        f"the Python files in {os.path.basename(attempt['code_dir'])}/"
        for attempt in imported
        if attempt.get("code_dir") and not trusts(run, attempt)
    ]
    configs = [] if trusts(run) else [(config, may_import)]
    configs += [(a.get("settings") or {}, False) for a in rerun if not trusts(run, a)]
    lines += [
        f"{key}: {value}"
        for node, is_importable in configs
        for key, value in leaves(node, numbered=True)
        if value is not None
        and key not in replaced
        and not _is_harmless(key, value, run.path, is_importable)
    ]
    if lines:
        listed = "".join(f"\n  {printable(line[:_MAX_LINE])}" for line in dict.fromkeys(lines))
        raise UserError(
            f"this account did not make {run.path} as it stands, and opening it would execute:"
            f"{listed}\nRead its config.yaml and code. If you trust them, add --trust "
            "(in Python, trust=True)."
        )


def _ledger() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "anyrank", "trusted")


def _checksum(path: Path) -> str | None:
    return file_sha256(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None


def _mark(folder: Path, attempt: Node | None) -> Path:
    """For an attempt, over all that says what to import. A manifest has its files' checksums."""
    if attempt is None:
        return _ledger() / json_sha256(["config", _checksum(folder / CONFIG)])
    manifest = folder / os.path.basename(str(attempt.get("code_dir"))) / SNAPSHOT_MANIFEST
    settings = json.loads(json.dumps(attempt.get("settings")))  # As run.json gives them back.
    return _ledger() / json_sha256([attempt.get("working_dir"), _checksum(manifest), settings])


def _is_harmless(key: str, name: Any, run: Path, may_import: bool) -> bool:
    if is_within(key, *_ACTIVE_KEYS) or any(mark in str(name) for mark in _LOOKED_UP):
        return False
    if not names_code(key):
        return True
    parts = name.split(".") if isinstance(name, str) else [""]
    if len(parts) == 2 and parts[0] == "__main__":  # The script or notebook that opens the run.
        return getattr(vars(sys.modules["__main__"]).get(parts[1]), "__module__", "") == "__main__"
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    if not key.endswith("._target_"):
        return may_import and is_within(key, "imports") and _is_in_project(name, run)
    is_known = is_within(name, *_KNOWN)
    for cut in range(len(parts) - 1, 0, -1):
        module, inside = ".".join(parts[:cut]), ".".join(parts[cut:])
        if is_known or (may_import and _is_in_project(module, run)):
            try:
                found = resolve_name(f"{module}:{inside}")
            except (AttributeError, ModuleNotFoundError):
                return False
            # A module also holds all that it has imported, as in net.os.system.
            defined_in = str(getattr(found, "__module__", ""))
            return _is_known(found) or (not is_known and _is_in_project(defined_in, run))
    return False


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


def _is_in_project(module: str, run: Path) -> bool:
    """In the working directory, or in a folder that the user's program has put on its path.

    PYTHONPATH does not count, since clusters install other people's software through it.
    """
    if module.partition(".")[0] in sys.stdlib_module_names and module not in sys.modules:
        return False
    if not (files := users_file(module)):
        return False
    path, depth = files[0], module.count(".") + (files[0].name == "__init__.py")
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

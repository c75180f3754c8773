"""Finding the user's source files and configs among their data, environments and outputs."""

import itertools
import os
import subprocess
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyrank

from ...general_util.user_code import is_installed
from ..config.schema import Node
from .modules import code_named
from .run_folder import LOCK, RECORD

MANIFEST = ".snapshot.json"
MAX_FILES, MAX_BYTES = 2000, 16 * 2**20
"""For Python files, and again for configs, which thus never crowd a Python file out."""
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_ENTRIES_PER_FOLDER = 2000, 100_000, 500
_MAX_OTHER_FILES = 100
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
_MAX_CONFIG_BYTES = 2**20
# A folder that holds one of these is an environment, a run, a sweep or a snapshot.
_MARKERS = {"pyvenv.cfg", "conda-meta", RECORD, LOCK, "multirun.yaml", MANIFEST}
_NOT_SOURCE = {"__pycache__", "site-packages", "dist-packages", "node_modules", "build"}
_NOT_SOURCE |= {"outputs", "multirun", "wandb", "mlruns", "lightning_logs"}
# Of anyrank's own folders in a checkout, only models/ is meant to be edited by its users.
_OWN = ("anyrank", "benchmarks", "conf", "data", "docs", "general_util", "tests", "trainer")


class _TooLarge(Exception):
    pass


def own_folders(paths: Sequence[str], working_dir: str) -> list[Path]:
    """The working directory, and the import paths that belong to neither Python nor anyrank."""
    here, own = Path(working_dir).resolve(), [Path(path).resolve() for path in anyrank.__path__]
    return [
        folder
        for folder in dict.fromkeys([here, *(Path(path).resolve() for path in paths)])
        if os.path.isdir(folder)
        and (folder == here or folder not in own)
        and not is_installed(str(folder))
        and not any(os.path.exists(path / MANIFEST) for path in (folder, *folder.parents))
    ]


def find_sources(folders: Sequence[Path], config: Node) -> tuple[list[Path], bool]:
    """The files to keep, and whether they are all: a huge folder is searched only in part."""
    skipped = {Path(parent, name).resolve() for parent in anyrank.__path__ for name in _OWN}
    data_root = Path(str(config["data"].get("root"))).resolve()
    named = {name.partition(".")[0] for name in code_named(config)}
    for scope in ("all", "packages", "named"):
        with suppress(_TooLarge):
            files = _walk(folders, skipped, data_root, scope, named)
            return _within_limits(files), scope == "all"
    return [], False


def _walk(
    starts: Sequence[Path], skipped: Collection[Path], data_root: Path, scope: str, named: set[str]
) -> Iterator[Path]:
    """Shallow files first. A scope other than "all" narrows what is entered from a start."""
    queue, entered, entries_seen = deque(starts), 0, 0
    passed_over = {*starts, *skipped}
    while queue:
        folder = queue.popleft()
        is_start, is_package = folder in starts, os.path.isfile(folder / "__init__.py")
        is_code = is_start or is_package or folder.name in named
        limit = _MAX_ENTRIES if is_code else _MAX_ENTRIES_PER_FOLDER
        entries, count = _entries(folder, limit + 1)
        if (entries_seen := entries_seen + count) > _MAX_ENTRIES:
            raise _TooLarge
        if scope == "named" and is_start:
            entries = [entry for entry in entries if entry.name.removesuffix(".py") in named]
        names = {entry.name for entry in entries}
        if count > limit or (not is_code and _holds_no_source(folder, names, data_root)):
            continue
        if (entered := entered + 1) > _MAX_FOLDERS:
            raise _TooLarge
        for entry in entries:
            if entry.name.endswith((".py", *_CONFIG_SUFFIXES)) and os.path.isfile(entry):
                yield Path(entry)
            elif _is_folder(entry) and (path := Path(entry)) not in passed_over:
                is_doubtful = entry.name in _NOT_SOURCE or entry.is_symlink()
                is_doubtful |= is_start and scope != "all"
                if not is_doubtful or entry.name in named or os.path.isfile(path / "__init__.py"):
                    queue.append(path)


def _entries(folder: Path, limit: int) -> tuple[list[os.DirEntry[str]], int]:
    """The visible ones among a folder's first entries, and how many were read."""
    try:
        with os.scandir(folder) as found:
            entries = list(itertools.islice(found, limit))
    except OSError:
        return [], 0
    visible = [e for e in entries if not e.name.startswith(".") or e.name in _MARKERS]
    return sorted(visible, key=lambda entry: entry.name), len(entries)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _holds_no_source(folder: Path, names: set[str], data_root: Path) -> bool:
    if names & _MARKERS:
        return True
    others = sum(not name.endswith(_CONFIG_SUFFIXES) for name in names)
    has_python = any(name.endswith(".py") for name in names)
    return not has_python and (folder == data_root or others > _MAX_OTHER_FILES)


def _within_limits(files: Iterator[Path]) -> list[Path]:
    kept: dict[bool, list[Path]] = {True: [], False: []}
    used = dict.fromkeys(kept, 0)
    for path in files:
        with suppress(OSError):
            size, is_python = path.stat().st_size, path.suffix == ".py"
            fits = len(kept[is_python]) < MAX_FILES and used[is_python] + size <= MAX_BYTES
            if is_python and not fits:
                raise _TooLarge
            if fits and (is_python or size <= _MAX_CONFIG_BYTES):
                kept[is_python].append(path)
                used[is_python] += size
    return [*kept[True], *kept[False]]


# Asking git about the user's project. Without git or a repository, the answers are empty.


_MAX_DIFF_BYTES = 8 * 2**20
# A diff that `git apply` takes, whatever the user's git settings are.
_APPLICABLE = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"
_SOURCE_SUFFIXES = ("py", "pyx", "c", "cc", "cpp", "cu", "cuh", "h", "hpp")


def state(folder: str, configs: Iterable[Path]) -> tuple[str | None, bytes]:
    """The commit, and the uncommitted changes to source files and `configs`.

    Any other file may be private, as a tracked `.env` is.
    """
    if not (commit := _git(folder, "rev-parse", "HEAD").decode().strip()):
        return None, b""
    top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    paths = [f":(top)*.{suffix}" for suffix in _SOURCE_SUFFIXES]
    paths += [f":(top,literal){p.relative_to(top)}" for p in configs if p.is_relative_to(top)]
    diff = _git(folder, "diff", *_APPLICABLE.split(), "HEAD", "--", *paths)
    return commit, diff[:_MAX_DIFF_BYTES]


def ignored(folder: Path) -> set[Path]:
    """The files and folders below `folder` that git ignores."""
    asked = "ls-files -z --others --ignored --exclude-standard --directory"
    return {folder / os.fsdecode(n) for n in _git(str(folder), *asked.split()).split(b"\0") if n}


def _git(folder: str, *arguments: str) -> bytes:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            capture_output=True,
            timeout=20,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""

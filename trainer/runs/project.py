"""The user's code: finding it among their data and outputs, and keeping a snapshot of it.

A snapshot is a folder `code-HASH` in a run, with a copy of the working directory's Python files
and of the configs that the run read. Those of other import paths are under `.paths/N`.
"""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml

import anyrank

from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256, replacing
from ...general_util.logger import get_child_logger
from ...general_util.redaction import redacted
from ...general_util.user_code import is_installed, is_users_module
from ..config.job import Job
from ..config.limits import load_yaml
from ..config.overrides import secrets_written_in
from ..config.secrets import Rules
from ..config.tree import leaves
from .modules import code_named, file_in, reachable
from .run_folder import LOCK, RECORD

log = get_child_logger("code")
SNAPSHOT_MANIFEST = ".snapshot.json"
_GIT_STATE = ".git-state"
"""In a snapshot: a line with the commit, then the uncommitted changes."""
MAX_FILES, MAX_BYTES = 2000, 16 * 2**20
"""For Python files, and again for configs, which thus never crowd a Python file out."""
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_ENTRIES_PER_FOLDER = 2000, 100_000, 500
_MAX_OTHER_FILES = 100
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
_MAX_CONFIG_BYTES = 2**20
# A folder that holds one of these is an environment, a run, a sweep or a snapshot.
_MARKERS = {"pyvenv.cfg", "conda-meta", RECORD, LOCK, "multirun.yaml", SNAPSHOT_MANIFEST}
_NOT_SOURCE = {"__pycache__", "site-packages", "dist-packages", "node_modules", "build"}
_NOT_SOURCE |= {"outputs", "multirun", "wandb", "mlruns", "lightning_logs"}
# Of anyrank's folders in a checkout, only models/ is meant to be edited by its users.
_CHECKOUT = ("anyrank", "benchmarks", "conf", "data", "docs", "general_util", "tests", "trainer")
_MAX_DIFF_BYTES = 8 * 2**20
# A diff that `git apply` takes, whatever the user's git settings are.
_APPLICABLE = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"
_SOURCE_SUFFIXES = ("py", "pyx", "c", "cc", "cpp", "cu", "cuh", "h", "hpp")


@dataclass(frozen=True)
class Snapshot:
    path: Path
    roots: list[str]
    """The folders that were copied. None lies in another; the first holds the working directory."""
    import_paths: list[str]
    """The folders, among and in the roots, that modules were imported from."""
    files: list[tuple[int, str, str]]
    """Each file's root, its path from there, and its SHA-256."""
    is_complete: bool = True
    commit: str | None = None
    diff: bytes = b""
    """With `commit`, what git said of the code. Only a snapshot that was just taken has them."""

    @property
    def sha256(self) -> str:
        """Of the Python files alone, wherever their folders were."""
        return json_sha256(sorted((n, sha) for _, n, sha in self.files if n.endswith(".py")))

    @property
    def copies(self) -> dict[Path, Path]:
        """From each root to its copy, which is its import path in the snapshot."""
        return {Path(root): self.path / _place(index) for index, root in enumerate(self.roots)}

    @property
    def copied_import_paths(self) -> list[str]:
        return [
            str(copy / Path(path).relative_to(root))
            for path in self.import_paths
            for root, copy in self.copies.items()
            if Path(path).is_relative_to(root)
        ]

    @property
    def checksums(self) -> dict[Path, str]:
        return {self.path / _place(index) / name: sha for index, name, sha in self.files}

    def is_intact(self) -> bool:
        """Its files are as they were, and nothing that could be imported has joined them."""
        listed = self.checksums
        with suppress(OSError):
            for path in self.path.rglob("*"):
                is_module = path.suffix in (".py", ".pyc", ".so") and path not in listed
                if path.is_symlink() or (is_module and path.parent.name != "__pycache__"):
                    return False
            return all(path.is_file() and file_sha256(path) == listed[path] for path in listed)
        return False

    def differences(self, other: "Snapshot") -> list[str]:
        """The Python files that differ, or that only one of the two has."""
        ours, theirs = ({(name, sha) for _, name, sha in each.files} for each in (self, other))
        return sorted({name for name, _ in ours ^ theirs if name.endswith(".py")})

    def copied_to(self, run: Path) -> "Snapshot":
        """With the git state of its time: what the repository holds by now says nothing of it."""
        commit, diff = b"", b""
        with suppress(OSError):
            commit, _, diff = (self.path / _GIT_STATE).read_bytes().partition(b"\n")
        snapshot = replace(self, commit=commit.decode(errors="replace") or None, diff=diff)
        sources = {(index, name): self.path / _place(index) / name for index, name, _ in self.files}
        return _write_snapshot(snapshot, run, sources, imported={})


def open_snapshot(path: Path) -> Snapshot:
    try:
        return Snapshot(path, **json.loads((path / SNAPSHOT_MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"cannot read the snapshot of the code in {path}: {error}.\n"
            "Start again with the current code."
        ) from error


class _TooLarge(Exception):
    pass


class Project:
    """The folders that hold a job's code. `earlier` is the snapshot of the attempt before."""

    def __init__(self, job: Job, earlier: Snapshot | None = None) -> None:
        self._job, self._earlier = job, earlier
        self._named = {name.partition(".")[0] for name in code_named(job.config)}
        self._data_root = Path(str(job.config["data"].get("root"))).resolve()
        self.folders = self._find_folders()

    def snapshot(self, imported: dict[Path, bytes]) -> Snapshot:
        """Keep the code in the job's folder.

        `imported` has the text of the modules that run, whatever their files hold by now.
        """
        job, folders = self._job, self.folders
        outermost = (min(filter(folder.is_relative_to, folders)) for folder in folders)
        roots = list(dict.fromkeys(outermost))
        found, is_complete = self._search()
        kept = self._files_to_keep(found, roots, imported)
        if not is_complete:
            log.info(
                f"{job.working_dir} is too large to keep all its code with the run, so only "
                f"{len(kept)} files are kept, with all that the config leads to."
            )
        sources = {
            (index, str(path.relative_to(root))): path
            for index, root in enumerate(roots)
            for path in kept
            if path.is_relative_to(root)
        }
        git = _git_state(job.working_dir, [path for path in kept if path.suffix != ".py"])
        draft = Snapshot(Path(), [*map(str, roots)], [*map(str, folders)], [], is_complete, *git)
        # Resuming reads no config files, which is no reason for a second snapshot.
        reusable = None if job.is_composed else self._earlier
        return _write_snapshot(draft, job.folder, sources, imported, reusable)

    def _find_folders(self) -> list[Path]:
        """The working directory, and the import paths that belong to neither Python nor anyrank."""
        here = Path(self._job.working_dir).resolve()
        anyranks = {Path(path).resolve() for path in anyrank.__path__} - {here}
        import_paths = (Path(path).resolve() for path in self._job.import_paths)
        folders = [
            folder
            for folder in dict.fromkeys([here, *import_paths])
            if os.path.isdir(folder)
            and folder not in anyranks
            and not is_installed(str(folder))
            and not any(os.path.exists(p / SNAPSHOT_MANIFEST) for p in (folder, *folder.parents))
        ]
        if not ((earlier := self._earlier) and earlier.files and folders):
            return folders
        # A run can be resumed from any folder. Either the project has moved here, or it has not.
        before = [Path(path) for path in earlier.import_paths]
        modules = [name for index, name, _ in earlier.files if not index and name.endswith(".py")]
        if not modules or folders[0] == before[0]:
            return folders
        if any(os.path.isfile(folders[0] / name) for name in modules):
            return [folder for folder in folders if folder != before[0]]
        return list(dict.fromkeys([*before, *folders[1:]]))

    def _files_to_keep(
        self, found: list[Path], roots: list[Path], imported: Collection[Path]
    ) -> list[Path]:
        read = {Path(path).resolve() for path in self._job.config_files or ()}
        ignored = {path for root in roots for path in _ignored_by_git(root)}
        reached = reachable(self._job.config, partial(file_in, self.folders))[0]
        used = {path for name, path in reached.items() if is_users_module(name, path)}

        def is_kept(path: Path) -> bool:
            if path.suffix != ".py":
                return path.resolve() in read and not self._may_hold_secret(path)
            # What git ignores may be private, as a local_settings.py is, so it has to be in use.
            return ignored.isdisjoint([path, *path.parents]) or path.resolve() in imported

        return sorted({*filter(is_kept, found), *used})

    def _may_hold_secret(self, config_file: Path) -> bool:
        """As the value of a key, even one that an override has replaced, or as a copy of one."""
        with suppress(OSError, ValueError, yaml.YAMLError):
            text, rules = config_file.read_text(encoding="utf-8-sig"), Rules.of(self._job.config)
            written = (secrets_written_in(*leaf, rules) for leaf in leaves(load_yaml(text)))
            return any(written) or redacted(text) != text
        return True

    def _search(self) -> tuple[list[Path], bool]:
        """The Python files and configs, and whether that is all of them."""
        for scope in ("all", "packages", "named"):  # A huge folder is searched only in part.
            with suppress(_TooLarge):
                return list(_within_limits(self._walk(scope))), scope == "all"
        return [], False

    def _walk(self, scope: str) -> Iterator[Path]:
        """Shallow files first. A scope other than "all" narrows what is entered from the top."""
        queue, folders_seen, entries_seen = deque(self.folders), 0, 0
        skipped = {Path(top, name).resolve() for top in anyrank.__path__ for name in _CHECKOUT}
        while queue:
            folder = queue.popleft()
            is_top = folder in self.folders
            is_code = is_top or self._is_importable(folder)
            limit = _MAX_ENTRIES if is_code else _MAX_ENTRIES_PER_FOLDER
            names = _first_names(folder, limit + 1)
            is_entered = len(names) <= limit and (is_code or self._may_hold_source(folder, names))
            entries_seen, folders_seen = entries_seen + len(names), folders_seen + is_entered
            if entries_seen > _MAX_ENTRIES or folders_seen > _MAX_FOLDERS:
                raise _TooLarge
            if scope == "named" and is_top:
                names = [name for name in names if name.removesuffix(".py") in self._named]
            for path in (folder / name for name in names if is_entered and name[0] != "."):
                if path.suffix in (".py", *_CONFIG_SUFFIXES) and os.path.isfile(path):
                    yield path
                elif os.path.isdir(path) and path not in skipped and path not in self.folders:
                    is_doubtful = path.name in _NOT_SOURCE or path.is_symlink()
                    is_doubtful |= is_top and scope != "all"
                    if not is_doubtful or self._is_importable(path):
                        queue.append(path)

    def _is_importable(self, folder: Path) -> bool:
        return folder.name in self._named or os.path.isfile(folder / "__init__.py")

    def _may_hold_source(self, folder: Path, names: list[str]) -> bool:
        visible = [name for name in names if name[0] != "."]
        others = sum(not name.endswith(_CONFIG_SUFFIXES) for name in visible)
        is_data = folder == self._data_root or others > _MAX_OTHER_FILES
        has_python = any(name.endswith(".py") for name in visible)
        return _MARKERS.isdisjoint(names) and (has_python or not is_data)


def _first_names(folder: Path, most: int) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.name for entry in itertools.islice(entries, most))
    return []


def _within_limits(files: Iterator[Path]) -> Iterator[Path]:
    """Too much Python is an error, whereas configs that do not fit are left out."""
    room = dict.fromkeys((True, False), (MAX_FILES, MAX_BYTES))
    for path in files:
        with suppress(OSError):
            size, is_python = path.stat().st_size, path.suffix == ".py"
            files_left, bytes_left = room[is_python]
            if files_left and size <= bytes_left and (is_python or size <= _MAX_CONFIG_BYTES):
                room[is_python] = files_left - 1, bytes_left - size
                yield path
            elif is_python:
                raise _TooLarge


def _place(root_index: int) -> str:
    return f".paths/{root_index}" if root_index else "."


def _write_snapshot(
    draft: Snapshot,
    run: Path,
    sources: dict[tuple[int, str], Path],
    imported: dict[Path, bytes],
    reusable: Snapshot | None = None,
) -> Snapshot:
    """Each file is read once, so an editor that saves it meanwhile cannot spoil its checksum."""
    texts = {}
    for place, path in sorted(sources.items()):
        with suppress(OSError):
            text = imported[path.resolve()] if path.resolve() in imported else path.read_bytes()
            texts[place] = text, path.stat().st_mode
    files = [(*place, hashlib.sha256(text).hexdigest()) for place, (text, _) in texts.items()]
    layout = {"roots": draft.roots, "import_paths": draft.import_paths}
    manifest = json.dumps(layout | {"files": files, "is_complete": draft.is_complete})
    snapshot = replace(draft, path=run / f"code-{json_sha256(manifest)[:12]}", files=files)
    has_same_layout = reusable and reusable.files and reusable.import_paths == draft.import_paths
    if reusable and has_same_layout and reusable.sha256 == snapshot.sha256 and reusable.is_intact():
        snapshot = replace(snapshot, path=reusable.path, files=reusable.files)
    elif files and not ((snapshot.path / SNAPSHOT_MANIFEST).exists() and snapshot.is_intact()):
        scratch = run / f".partial-{os.getpid()}-{snapshot.path.name}"
        try:
            for (index, name), (text, mode) in texts.items():
                copy = scratch / _place(index) / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
                copy.chmod(mode)
            (scratch / SNAPSHOT_MANIFEST).write_text(manifest, encoding="utf-8")
            shutil.rmtree(snapshot.path, ignore_errors=True)
            scratch.rename(snapshot.path)
        except OSError as error:  # A failed write names no file.
            raise OSError(error.errno, error.strerror, str(snapshot.path)) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    if files and snapshot.commit:
        with replacing(snapshot.path / _GIT_STATE) as scratch:
            scratch.write_bytes(f"{snapshot.commit}\n".encode() + snapshot.diff)
    return snapshot


def _git_state(folder: str, configs: Iterable[Path]) -> tuple[str | None, bytes]:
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


def _ignored_by_git(folder: Path) -> set[Path]:
    asked = "ls-files -z --others --ignored --exclude-standard --directory"
    return {folder / os.fsdecode(n) for n in _git(str(folder), *asked.split()).split(b"\0") if n}


def _git(folder: str, *arguments: str) -> bytes:
    """Without git or a repository, the answer is empty."""
    command, quiet = ["git", "--no-optional-locks", "-C", folder, *arguments], subprocess.DEVNULL
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, stdin=quiet, stderr=quiet, timeout=20)
    return b""

"""The user's code: which modules a run imports, their checksums, and taking a snapshot of it.

A snapshot is a folder `code-HASH` in a run, with a copy of the working directory's Python files
and of the configs that the run read. Those of other import paths are under `.paths/N`.
Nothing here imports torch, or any of the user's modules.
"""

import ast
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from subprocess import DEVNULL, SubprocessError, check_output

import yaml

import anyrank

from ...general_util import user_code
from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256, replacing
from ...general_util.logger import get_child_logger
from ...general_util.redaction import redacted
from ..config import targets
from ..config.job import Job
from ..config.limits import load_yaml
from ..config.overrides import secrets_written_in
from ..config.schema import Node
from ..config.secrets import Rules
from ..config.tree import leaves
from .definitions import Definitions
from .run_folder import LOCK, RECORD

log = get_child_logger("code")
Modules = dict[str, str]
"""From a module's file to its SHA-256.

The file is named from the import path or the working directory that holds it, so that a project
may move. Any other has its whole path.
"""
SNAPSHOT_MANIFEST = ".snapshot.json"
_GIT_STATE = ".git-state"
MAX_FILES, _MAX_BYTES, _MAX_FOLDERS, _MAX_ENTRIES = 2000, 16 * 2**20, 2000, 100_000
# A folder holds data if it has more entries than these, and no __init__.py or no Python at all.
_MAX_WITHOUT_INIT, _MAX_WITHOUT_PYTHON = 500, 100
# A folder that holds one of these is an environment, a run, a sweep or a snapshot.
_MARKERS = {"pyvenv.cfg", "conda-meta", RECORD, LOCK, "multirun.yaml", SNAPSHOT_MANIFEST}
_NOT_SOURCE = {"__pycache__", "site-packages", "dist-packages", "node_modules", "build"}
_NOT_SOURCE |= {"outputs", "multirun", "wandb", "mlruns", "lightning_logs"}
# Of anyrank's folders in a checkout, only models/ is meant to be edited by its users.
_CHECKOUT = ("anyrank", "benchmarks", "conf", "data", "docs", "general_util", "tests", "trainer")
_IMPORTS_BY_NAME = {"import_module", "__import__", "instantiate", "get_class", "get_method"}
_LIST_IGNORED = "ls-files -z --others --ignored --exclude-standard --directory"
_MAX_DIFF_BYTES = 8 * 2**20
_imported_by_caller: set[str] = set()


def note_callers_modules() -> None:
    """What a script has imported before it trains is the run's only if the config leads there."""
    _imported_by_caller.update(sys.modules)
    user_code.note_sources()


def names_code(key: str) -> bool:
    return bool(re.search(r"(^imports|\._target_)(\.|$)", key))


def code_named(config: Node) -> list[str]:
    return [str(value) for key, value in leaves(config) if value and names_code(key)]


def definitions_of(config: Node) -> Definitions:
    keys = filter(targets.passed.__contains__, targets.keys_bound_to_process(config))
    found = Definitions(code_named(config), {key: targets.passed[key].value for key in keys})
    # The config pins a module's attributes as they were before training changed them.
    found.checksums.pop("model", None)
    found.values.discard("model")
    return found


def _reachable(
    names: Iterable[str], folders: Sequence[str | Path] | None = None
) -> tuple[dict[str, Path], bool]:
    """The modules among `names`, and all that their import statements lead to.

    They are looked for in `folders`, or else among the user's that this process would import.
    Also whether any of them imports by a name that it computes.
    """
    waiting, seen, found, has_dynamic_imports = set(names), {""}, {}, False
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        waiting.add(parent := name.rpartition(".")[0])
        if folders is None:
            path = files[1] if (files := user_code.users_file(name)) else None
        else:
            path = user_code.file_in(folders, name)
        if path:
            found[name] = path
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                package = name if path.name == "__init__.py" else parent
                imported, is_dynamic = _imports_in(path.read_bytes(), package)
                waiting |= imported
                has_dynamic_imports |= is_dynamic
    return found, has_dynamic_imports


@cache
def _imports_in(source: bytes, package: str) -> tuple[set[str], bool]:
    names, is_dynamic = set[str](), False
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names |= {f"{base}.{alias.name}" for alias in node.names}
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)):
                is_dynamic |= called in _IMPORTS_BY_NAME
    return names, is_dynamic


def _file_name(name: str, file: Path) -> str:
    return name.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")


def reachable_modules(config: Node, folders: Sequence[str] | None = None) -> Modules:
    """Those that the config leads to, in `folders` or else as this process would import them."""
    found = {}
    for name, path in sorted(_reachable(code_named(config), folders)[0].items()):
        with suppress(OSError):
            found[_file_name(name, path)] = file_sha256(path)
    return found


def current_checksums(then: Modules, folders: Sequence[str], counts_loaded: bool = True) -> Modules:
    """The checksums that these modules have now. One that cannot be found is left out.

    A loaded module has changed if either its file or what was imported has.
    """
    found = {}
    for file, before in then.items():
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        loaded = user_code.loaded_file(name) if counts_loaded else None
        paths = [loaded[1]] if loaded else [Path(folder, file) for folder in folders]
        with suppress(OSError, StopIteration):
            found[file] = file_sha256(next(filter(os.path.isfile, paths)))
        source = user_code.loaded_source(name) if loaded else None
        if source is not None and found.get(file) == before:
            found[file] = hashlib.sha256(source).hexdigest()
    return found


class ImportedModules:
    """Follows what a job imports in this process."""

    def __init__(self, config: Node, import_paths: Sequence[str]) -> None:
        self._config, self._folders = config, list(import_paths)
        self._seen: set[str] = set()
        self._found: Modules = {}
        self.sources: dict[Path, bytes] = {}
        """The text that was imported, by its file's real path."""
        self.definitions = definitions_of(config)
        """Those of a script or a notebook, as they were before the job."""

    def unchanged_definitions(self) -> dict[str, str]:
        """A value that the job has changed, such as a list of losses, is its state and no input."""
        before, now = self.definitions, definitions_of(self._config).checksums
        changed = {name for name in before.values if now.get(name) != before.checksums[name]}
        return {name: sha for name, sha in before.checksums.items() if name not in changed}

    def so_far(self) -> Modules:
        if not self._seen and self._config["data"].get("num_workers"):
            # What the loader's workers import is not seen in this process.
            self._found = reachable_modules({"data": self._config["data"]})
        names = set(user_code.users_modules()) - self._seen
        self._seen |= names
        loaded = {name: files for name in names if (files := user_code.loaded_file(name))}
        others = loaded.keys() & {"__main__", "__mp_main__"}
        if doubtful := loaded.keys() & (_imported_by_caller | others):
            named = [*code_named(self._config), *self.definitions.modules]
            reached, has_dynamic_imports = _reachable(named)
            others = (others if has_dynamic_imports else doubtful) - reached.keys()
        for name in loaded.keys() - others:
            if (source := user_code.loaded_source(name)) is not None:
                self._found[self._key(name, loaded[name][0])] = hashlib.sha256(source).hexdigest()
                self.sources[loaded[name][0].resolve()] = source
        return dict(sorted(self._found.items()))

    def _key(self, name: str, file: Path) -> str:
        key = _file_name(name, file)
        if any(Path(folder, key) == file for folder in self._folders):
            return key
        return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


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
    """False for a project that was too large to search."""
    git_state: bytes = b""
    """A line with the commit, then the uncommitted changes. `open_snapshot` leaves it unread."""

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
        state = self.path / _GIT_STATE
        snapshot = replace(self, git_state=state.read_bytes() if state.is_file() else b"")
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


def snapshot_of(run: Path, attempt: Node) -> Snapshot | None:
    """None if the attempt's code was not kept. One that had no code has an empty snapshot."""
    if name := attempt.get("code_dir"):
        with suppress(UserError):
            return open_snapshot(run / os.path.basename(name))
    return Snapshot(run, [], [], []) if "code_sha256" in attempt and not name else None


class Project:
    """The folders that hold a job's code. `earlier` is the snapshot of the attempt before."""

    def __init__(self, job: Job, earlier: Snapshot | None = None) -> None:
        self._job, self._named = job, {name.partition(".")[0] for name in code_named(job.config)}
        self._data_root = Path(str(job.config["data"].get("root"))).resolve()
        self._anyranks = {Path(t, name).resolve() for t in anyrank.__path__ for name in _CHECKOUT}
        self._folders = folders = _code_folders(job, earlier)
        self._roots = list(dict.fromkeys(min(filter(f.is_relative_to, folders)) for f in folders))

    def snapshot(self, imported: dict[Path, bytes]) -> Snapshot:
        """Keep the code in the job's folder.

        `imported` has the text of the modules that run, whatever their files hold by now.
        """
        job, everything = self._job, self._python_files(only_packages=False)
        found = (self._python_files(only_packages=True) or []) if everything is None else everything
        # What git ignores may be private, as a local_settings.py is, so it has to be in use.
        ignored = {
            root / os.fsdecode(name)
            for root in self._roots
            for name in filter(None, _git(root, _LIST_IGNORED).split(b"\0"))
        }
        kept = {p for p in found if ignored.isdisjoint([p, *p.parents]) or p.resolve() in imported}
        reached = _reachable(code_named(job.config), self._folders)[0]
        kept |= {path for name, path in reached.items() if user_code.is_users_module(name, path)}
        if everything is None:
            log.info(
                f"{job.working_dir} is too large to keep all its code with the run, so only "
                f"{len(kept)} files are kept, with all that the config leads to."
            )
        read = (Path(path).resolve() for path in job.config_files or ())
        configs = list(filter(self._may_keep_config, read))
        sources = {
            (index, str(path.relative_to(root))): path
            for index, root in enumerate(self._roots)
            for path in (*kept, *configs)
            if path.is_relative_to(root)
        }
        layout = [*map(str, self._roots)], [*map(str, self._folders)]
        git_state = _git_state(job.working_dir, configs)
        draft = Snapshot(Path(), *layout, [], everything is not None, git_state)
        return _write_snapshot(draft, job.folder, sources, imported)

    def _may_keep_config(self, path: Path) -> bool:
        """One of the user's that is not hidden, and holds no secret, even an overridden one."""
        places = [path.relative_to(root) for root in self._roots if path.is_relative_to(root)]
        is_users = self._anyranks.isdisjoint(path.parents) and not user_code.is_installed(str(path))
        with suppress(OSError, ValueError, yaml.YAMLError):
            if is_users and places and "/." not in f"/{places[0]}":
                text, rules = path.read_text(encoding="utf-8-sig"), Rules.of(self._job.config)
                written = (secrets_written_in(*leaf, rules) for leaf in leaves(load_yaml(text)))
                return not any(written) and redacted(text) == text
        return False

    def _python_files(self, only_packages: bool) -> list[Path] | None:
        """None if the search passes a limit. `only_packages` narrows what is entered at the top."""
        found, waiting, entered, entries, size = [], list(self._folders), 0, 0, 0
        passed_over = {*self._anyranks, *self._folders}
        for folder in waiting:  # It grows meanwhile.
            is_top = folder in self._folders
            is_code = is_top or self._is_importable(folder)
            limit = _MAX_ENTRIES if is_code else _MAX_WITHOUT_INIT
            names = []
            with suppress(OSError), os.scandir(folder) as listing:  # It may have millions.
                names = [entry.name for entry in itertools.islice(listing, limit + 1)]
            is_entered = len(names) <= limit and (is_code or self._may_hold_source(folder, names))
            entered, entries = entered + is_entered, entries + len(names)
            for path in (folder / name for name in names if is_entered and name[0] != "."):
                if path.suffix == ".py" and os.path.isfile(path):
                    found.append(path)
                    with suppress(OSError):
                        size += path.stat().st_size
                elif os.path.isdir(path) and path not in passed_over:
                    is_doubtful = path.name in _NOT_SOURCE or path.is_symlink()
                    if self._is_importable(path) or not (is_doubtful or (is_top and only_packages)):
                        waiting.append(path)
            is_too_much = len(found) > MAX_FILES or size > _MAX_BYTES
            if is_too_much or entered > _MAX_FOLDERS or entries > _MAX_ENTRIES:
                return None
        return found

    def _is_importable(self, folder: Path) -> bool:
        return folder.name in self._named or os.path.isfile(folder / "__init__.py")

    def _may_hold_source(self, folder: Path, names: list[str]) -> bool:
        is_data = folder == self._data_root or len(names) > _MAX_WITHOUT_PYTHON
        has_python = any(name.endswith(".py") and name[0] != "." for name in names)
        return _MARKERS.isdisjoint(names) and (has_python or not is_data)


def _code_folders(job: Job, earlier: Snapshot | None) -> list[Path]:
    """The working directory, and the import paths that belong to neither Python nor anyrank."""
    paths = [Path(path).resolve() for path in (job.working_dir, *job.import_paths)]
    anyranks = {Path(path).resolve() for path in anyrank.__path__} - {paths[0]}
    folders = [
        folder
        for folder in dict.fromkeys(paths)
        if os.path.isdir(folder)
        and folder not in anyranks
        and not user_code.is_installed(str(folder))
        and not any(os.path.exists(p / SNAPSHOT_MANIFEST) for p in (folder, *folder.parents))
    ]
    if not (earlier and folders):
        return folders
    # A run can be resumed from any folder. Either the project has moved here, or it has not.
    before = [Path(path) for path in earlier.import_paths]
    modules = [name for index, name, _ in earlier.files if not index and name.endswith(".py")]
    if not modules or folders[0] == before[0]:
        return folders
    if any(os.path.isfile(folders[0] / name) for name in modules):
        return [folder for folder in folders if folder != before[0]]
    return list(dict.fromkeys([*before, *folders[1:]]))


def _place(root_index: int) -> str:
    return f".paths/{root_index}" if root_index else "."


def _write_snapshot(
    draft: Snapshot, run: Path, sources: dict[tuple[int, str], Path], imported: dict[Path, bytes]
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
    stored = snapshot.path / SNAPSHOT_MANIFEST
    is_there = stored.exists() and stored.read_bytes() == manifest.encode() and snapshot.is_intact()
    if files and not is_there:
        try:
            with replacing(snapshot.path) as scratch:
                for (index, name), (text, mode) in texts.items():
                    copy = scratch / _place(index) / name
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(text)
                    copy.chmod(mode)
                (scratch / SNAPSHOT_MANIFEST).write_text(manifest, encoding="utf-8")
                shutil.rmtree(snapshot.path, ignore_errors=True)
        except OSError as error:  # A failed write names no file.
            raise OSError(error.errno, error.strerror, str(snapshot.path)) from error
    if files and snapshot.git_state:
        with replacing(snapshot.path / _GIT_STATE) as scratch:
            scratch.write_bytes(snapshot.git_state)
    return snapshot


def _git_state(folder: str, configs: Iterable[Path]) -> bytes:
    """The changes are those to source files and `configs`.

    Any other file may be private, as a tracked `.env` is.
    """
    if not (commit := _git(folder, "rev-parse HEAD")):
        return b""
    top = Path(os.fsdecode(_git(folder, "rev-parse --show-toplevel").removesuffix(b"\n")))
    paths = [f":(top)*.{end}" for end in ("py", "pyx", "c", "cc", "cpp", "cu", "cuh", "h", "hpp")]
    paths += [f":(top,literal){p.relative_to(top)}" for p in configs if p.is_relative_to(top)]
    # A diff that `git apply` takes, whatever the user's git settings are.
    style = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"
    return commit + _git(folder, f"diff {style} HEAD --", *paths)[:_MAX_DIFF_BYTES]


def _git(folder: str | Path, words: str, *paths: str) -> bytes:
    """Without git or a repository, the answer is empty."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *words.split(), *paths]
    with suppress(OSError, SubprocessError):
        return check_output(command, stdin=DEVNULL, stderr=DEVNULL, timeout=20)
    return b""

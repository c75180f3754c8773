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

from ...general_util import UserError, file_sha256, json_sha256, log, redacted, replacing, user_code
from ..config import Job, Node, leaves, targets
from ..config.limits import load_yaml
from ..config.overrides import secrets_written_in
from ..config.secrets import Rules
from .definitions import Definitions
from .run_folder import LOCK, RECORD

Modules = dict[str, str]
"""The SHA-256 by file. So that a project may move, a file is named from the import path or the
working directory that holds it, if any."""
SNAPSHOT_MANIFEST = ".snapshot.json"
_GIT_STATE = ".git-state"
MAX_FILES, _MAX_BYTES, _MAX_ENTRIES = 2000, 16 * 2**20, 100_000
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
        if path and os.access(path, os.R_OK):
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
    paths, _ = _reachable(code_named(config), folders)
    return {_file_name(name, paths[name]): file_sha256(paths[name]) for name in sorted(paths)}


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
        draft = replace(self, git_state=state.read_bytes() if state.is_file() else b"")
        sources = {(index, name): self.path / _place(index) / name for index, name, _ in self.files}
        return _write_files(draft, run, sources, imported={})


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


def write_snapshot(job: Job, earlier: Snapshot | None, imported: dict[Path, bytes]) -> Snapshot:
    """Keep the code in the job's folder. `earlier` is the snapshot of the attempt before.

    `imported` has the text of the modules that run, whatever their files hold by now.
    """
    folders = _code_folders(job, earlier)
    roots = list(dict.fromkeys(min(filter(f.is_relative_to, folders)) for f in folders))
    anyranks = {Path(top, name).resolve() for top in anyrank.__path__ for name in _CHECKOUT}
    found, is_complete = _python_files(job, folders, anyranks)
    # What git ignores may be private, as a local_settings.py is, so it has to be in use.
    ignored = {
        root / os.fsdecode(name)
        for root in roots
        for name in filter(None, _git(root, _LIST_IGNORED).split(b"\0"))
    }
    kept = {p for p in found if ignored.isdisjoint([p, *p.parents]) or p.resolve() in imported}
    reached = _reachable(code_named(job.config), folders)[0]
    kept |= {path for name, path in reached.items() if user_code.is_users_module(name, path)}
    read = [Path(path).resolve() for path in job.config_files or ()]
    configs = [p for p in read if anyranks.isdisjoint(p.parents) and _is_public(p, roots, job)]
    sources = {
        (index, str(path.relative_to(root))): path
        for index, root in enumerate(roots)
        for path in (*kept, *configs)
        if path.is_relative_to(root)
    }
    layout = [*map(str, roots)], [*map(str, folders)]
    draft = Snapshot(Path(), *layout, [], is_complete, _git_state(job.working_dir, configs))
    return _write_files(draft, job.folder, sources, imported)


def _is_public(config: Path, roots: list[Path], job: Job) -> bool:
    """A file of the user's that is not hidden, and holds no secret, even an overridden one."""
    places = [config.relative_to(root) for root in roots if config.is_relative_to(root)]
    with suppress(OSError, ValueError, yaml.YAMLError):
        if places and "/." not in f"/{places[0]}" and not user_code.is_installed(str(config)):
            text, rules = config.read_text(encoding="utf-8-sig"), Rules.of(job.config)
            written = (secrets_written_in(*leaf, rules) for leaf in leaves(load_yaml(text)))
            return not any(written) and redacted(text) == text
    return False


def _python_files(job: Job, folders: list[Path], anyranks: set[Path]) -> tuple[list[Path], bool]:
    """Also whether those are all. Past a limit, only the ones at the top are given."""
    named = {name.partition(".")[0] for name in code_named(job.config)}
    data_root = Path(str(job.config["data"].get("root"))).resolve()
    found, waiting, entries, size = list[Path](), list(folders), 0, 0
    for folder in waiting:  # It grows meanwhile.
        is_package = os.path.isfile(folder / "__init__.py")
        is_code = is_package or folder in folders or folder.name in named
        paths, most = [], _MAX_ENTRIES if is_code else _MAX_WITHOUT_INIT
        with suppress(OSError), os.scandir(folder) as listing:  # It may have millions.
            paths = [Path(entry) for entry in itertools.islice(listing, most + 1)]
        visible = [path for path in paths if path.name[0] != "."]
        sources = [path for path in visible if path.suffix == ".py" and os.path.isfile(path)]
        is_data = not sources and (folder == data_root or len(paths) > _MAX_WITHOUT_PYTHON)
        is_other = folder.name in _NOT_SOURCE or _MARKERS & {path.name for path in paths}
        if len(paths) <= most and (is_code or not (is_data or is_other or folder.is_symlink())):
            found += sources
            waiting += [p for p in visible if os.path.isdir(p) and p not in {*anyranks, *folders}]
            size += sum(map(os.path.getsize, sources))
        entries += len(paths)
        if len(found) > MAX_FILES or size > _MAX_BYTES or entries > _MAX_ENTRIES:
            log.info(f"{job.working_dir} is too large to keep more than the code that is in use.")
            return [path for path in found if path.parent in folders][:MAX_FILES], False
    return found, True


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


def _write_files(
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
    """With the changes to source and `configs` alone: other files may be private, as `.env` is."""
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

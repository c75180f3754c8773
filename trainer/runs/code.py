"""Snapshots of the user's code in a run folder. Imports no torch.

A snapshot is a folder `code-HASH`, with a copy of the working directory's Python files and of
the configs that the run read. Those of other import paths are under `.paths/N`.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml

from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256
from ...general_util.logger import get_child_logger
from ...general_util.redaction import redacted
from ...general_util.user_code import is_users_module
from ..config.job import CONFIG_FILES, Job
from ..config.limits import load_yaml
from ..config.overrides import secrets_written_in
from ..config.schema import Node
from ..config.secrets import Rules, leaves
from . import code_files
from .code_files import MANIFEST, find_sources, own_folders
from .code_imports import Copies
from .modules import Modules, checksums, file_in, reachable, sha256_of
from .run_folder import Run

log = get_child_logger("code")
_OPTION, _ONLY = "code", "code_only"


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

    @property
    def configs(self) -> list[Path]:
        """The originals."""
        return [Path(self.roots[i], name) for i, name, _ in self.files if not name.endswith(".py")]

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


def take_snapshot(
    job: Job, earlier: Snapshot | None = None, imported: dict[Path, bytes] | None = None
) -> Snapshot:
    """Keep the job's code in its folder. `earlier` is that of the attempt that it continues.

    `imported` has the text of the modules that it runs, whatever their files hold by now. Nothing
    is written if the folder has this code already, or if there is none.
    """
    imported = imported or {}
    if frozen := snapshot_in_use(job):
        now, sources = frozen, list(frozen.copies.values())
    else:
        now = _look(job, earlier, imported)
        sources = [Path(root) for root in now.roots]
        if not now.is_complete:
            log.info(
                f"{job.working_dir} is too large to keep all its code with the run, so only "
                f"{len(now.files)} files are kept, with all that the config leads to."
            )
    now = _named(now, job.folder)
    if not now.files or ((now.path / MANIFEST).exists() and now.is_intact()):
        return now
    scratch = now.path.with_name(f".partial-{os.getpid()}-{now.path.name}")
    try:
        copied = []
        for index, name, _ in now.files:
            copy = scratch / _place(index) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            # The copy is what counts: an editor may have saved or removed the file meanwhile.
            with suppress(FileNotFoundError):
                if (text := imported.get((sources[index] / name).resolve())) is None:
                    shutil.copy(sources[index] / name, copy)
                else:
                    copy.write_bytes(text)
                    with suppress(FileNotFoundError):
                        shutil.copymode(sources[index] / name, copy)
                copied.append((index, name, file_sha256(copy)))
        now = _named(replace(now, files=copied), job.folder)
        (scratch / MANIFEST).write_text(_manifest(now), encoding="utf-8")
        shutil.rmtree(now.path, ignore_errors=True)
        scratch.rename(now.path)
    except OSError as error:  # A failed copy names its source, which is not at fault.
        raise OSError(error.errno, error.strerror, str(now.path)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return now


def attempts_before(run: Run, step: int) -> list[Node]:
    """Those that trained the steps up to `step`, and at least the first."""
    attempts = run.stored.attempts
    return [each for each in attempts if each.get("start_step", 0) < step] or attempts[:1]


def attempt_of(run: Run, step: int | None = None) -> Node:
    """The one that trained `step`, or else the last.

    A later attempt repeats the steps that a killed one had done since its last checkpoint.
    """
    attempts = run.stored.attempts if step is None else attempts_before(run, step)
    return attempts[-1] if attempts else {}


def snapshot_of(run: Run, step: int | None = None) -> Snapshot | None:
    """The code that trained `step`, or else the last attempt's. None if that was not kept."""
    if "code_sha256" not in (attempt := attempt_of(run, step)):
        return None
    if not (name := attempt.get("code_dir")):
        return Snapshot(run.path, [], [], [])
    with suppress(UserError):
        return open_snapshot(run.path / os.path.basename(name))
    return None


def modules_of(run: Run, step: int | None = None) -> Modules:
    """The user's modules that trained `step`. Older runs' are worked out from their snapshot."""
    if isinstance(recorded := attempt_of(run, step).get("modules"), dict):
        return recorded
    folders = snapshot.copied_import_paths if (snapshot := snapshot_of(run, step)) else []
    return checksums(reachable(run.config, partial(file_in, folders))[0])


def differences(first: Snapshot, second: Snapshot) -> list[str]:
    a, b = ({(name, sha) for _, name, sha in snapshot.files} for snapshot in (first, second))
    return sorted({name for name, _ in a ^ b if name.endswith(".py")})


def with_code_of(run: Run, job: Job, step: int | None = None) -> Job:
    """The job, set to import the user's modules from `snapshot_of(run, step)`."""
    if not (snapshot := snapshot_of(run, step)):
        raise UserError(f"{run.path} has no snapshot of its code.\nUse the current code.")
    return with_snapshot(job, snapshot)


def with_snapshot(job: Job, snapshot: Snapshot, only: Modules | None = None) -> Job:
    if not snapshot.files:
        return job
    paths = list(dict.fromkeys([*snapshot.copied_import_paths, *job.import_paths]))
    options = {_OPTION: str(snapshot.path), _ONLY: only}
    return replace(job, import_paths=paths, options=job.options | options)


def snapshot_in_use(job: Job) -> Snapshot | None:
    return open_snapshot(Path(job.options[_OPTION])) if _OPTION in job.options else None


def can_see_snapshot(job: Job) -> bool:
    return _OPTION not in job.options or Path(job.options[_OPTION], MANIFEST).exists()


def import_code_of(job: Job) -> None:
    """From now on this process imports from the job's snapshot, if it has one."""
    if copies := _copies_for(job):
        copies.install()


def importing_from(job: Job) -> AbstractContextManager[None]:
    """The same for a while. Other versions of its modules are set aside meanwhile."""
    return copies.installed() if (copies := _copies_for(job)) else nullcontext()


def has_imported_other_code(job: Job) -> bool:
    return bool((copies := _copies_for(job)) and copies.in_the_way())


def _copies_for(job: Job) -> Copies | None:
    if not (snapshot := snapshot_in_use(job)):
        return None
    if not snapshot.is_intact():
        raise UserError(
            f"the code in {snapshot.path} was changed or damaged.\n"
            "Use the current code, with --code current."
        )
    only = job.options.get(_ONLY)
    files = {path for path, sha in snapshot.checksums.items() if not only or sha in only.values()}
    return Copies(snapshot.copies, snapshot.copied_import_paths, files)


def _place(root_index: int) -> str:
    return f".paths/{root_index}" if root_index else "."


def _manifest(snapshot: Snapshot) -> str:
    return json.dumps({key: value for key, value in vars(snapshot).items() if key != "path"})


def _named(snapshot: Snapshot, folder: Path) -> Snapshot:
    return replace(snapshot, path=folder / f"code-{json_sha256(_manifest(snapshot))[:12]}")


def open_snapshot(path: Path) -> Snapshot:
    try:
        return Snapshot(path, **json.loads((path / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"cannot read the snapshot of the code in {path}: {error}.\n"
            "Start again with the current code."
        ) from error


def _look(job: Job, earlier: Snapshot | None, imported: dict[Path, bytes]) -> Snapshot:
    """The code as it is now, not yet copied anywhere."""
    folders = own_folders(job.import_paths, job.working_dir)
    if earlier and earlier.files and folders and str(folders[0]) != earlier.import_paths[0]:
        # A run can be resumed from any folder. Either the project has moved here, or it has not.
        here, then = folders[0], [Path(path) for path in earlier.import_paths]
        modules = [name for index, name, _ in earlier.files if not index and name.endswith(".py")]
        if any(os.path.isfile(here / name) for name in modules):
            folders = [folder for folder in folders if folder != then[0]]
        elif modules:
            folders = list(dict.fromkeys([*then, *folders[1:]]))
    outermost = (
        min(filter(f.is_relative_to, folders), key=lambda p: len(p.parts)) for f in folders
    )
    roots = list(dict.fromkeys(outermost))
    found, is_complete = find_sources(folders, job.config)
    read = {Path(path).resolve() for path in job.options.get(CONFIG_FILES, ())}
    ignored = {path for root in roots for path in code_files.ignored(root)}
    reached = reachable(job.config, partial(file_in, folders))[0]
    used = {path for name, path in reached.items() if is_users_module(name, path)}
    found = list(dict.fromkeys([*found, *used]))

    def is_kept(path: Path) -> bool:
        if path.suffix != ".py":
            return path.resolve() in read and not _may_hold_secret(path, job.config)
        # What git ignores may be private, as a local_settings.py is, so it has to be in use.
        is_ignored = not ignored.isdisjoint([path, *path.parents])
        return not is_ignored or path in used or path.resolve() in imported

    files = sorted(_described(filter(is_kept, found), roots, imported))
    now = Snapshot(Path(), list(map(str, roots)), list(map(str, folders)), files, is_complete)
    if earlier and not read and now.sha256 == earlier.sha256:
        # Resuming reads no config files, which is no reason for a second snapshot.
        same = replace(now, files=earlier.files)
        return same if _manifest(same) == _manifest(earlier) and earlier.is_intact() else now
    return now


def _may_hold_secret(path: Path, config: Node) -> bool:
    """As the value of a key, even one that an override has replaced, or as a copy of one."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        text, rules = path.read_text(encoding="utf-8-sig"), Rules.of(config)
        written = (secrets_written_in(key, value, rules) for key, value in leaves(load_yaml(text)))
        return any(written) or redacted(text) != text
    return True


def _described(
    paths: Iterable[Path], roots: list[Path], imported: dict[Path, bytes]
) -> Iterator[tuple[int, str, str]]:
    for path in paths:
        index = next(index for index, root in enumerate(roots) if path.is_relative_to(root))
        with suppress(OSError):
            text = imported.get(path.resolve())
            checksum = file_sha256(path) if text is None else sha256_of(text)
            yield index, str(path.relative_to(roots[index])), checksum

"""Snapshots of the user's code in a run folder. Imports no torch.

A snapshot is a folder `code-HASH`, with a copy of the working directory's Python files and
configs. Those of other import paths are under `.paths/N`.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.files import file_sha256, json_sha256
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.schema import Node
from .code_imports import import_from_copies
from .run_folder import Run
from .sources import MANIFEST, find_sources, own_folders

log = get_child_logger("code")
_OPTION = "code"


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

    def is_intact(self) -> bool:
        with suppress(OSError):
            return all(file_sha256(self.path / _place(i) / n) == sha for i, n, sha in self.files)
        return False


def take_snapshot(job: Job, earlier: Snapshot | None = None) -> Snapshot:
    """Keep the job's code in its folder. `earlier` is that of the attempt that it continues.

    Nothing is written if the folder has this code already, or if there is none.
    """
    if frozen := snapshot_in_use(job):
        now, sources = frozen, list(frozen.copies.values())
    else:
        now = _look(job.working_dir, job.import_paths, job.config, earlier)
        sources = [Path(root) for root in now.roots]
        if not now.is_complete:
            log.warning(
                f"{job.working_dir} is too large to keep all its code with the run, so only "
                f"{len(now.files)} files are kept. Run from your project's own folder."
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
                shutil.copy(sources[index] / name, copy)
                copied.append((index, name, file_sha256(copy)))
        now = _named(replace(now, files=copied), job.folder)
        (scratch / MANIFEST).write_text(_manifest(now), encoding="utf-8")
        shutil.rmtree(now.path, ignore_errors=True)
        scratch.rename(now.path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return now


def snapshot_of(run: Run, step: int | None = None) -> Snapshot | None:
    """The code that trained `step`, or else the last attempt's. None if that was not kept."""
    attempts = run.stored.attempts
    if step is not None:
        attempts = [each for each in attempts if each.get("start_step", 0) < step] or attempts[:1]
    if not attempts or "code_sha256" not in attempts[-1]:
        return None
    if not (name := attempts[-1].get("code_dir")):
        return Snapshot(run.path, [], [], [])
    with suppress(UserError):
        return _open(run.path / os.path.basename(name))
    return None


def changed_files(run: Run, step: int | None = None) -> list[str]:
    """The Python files that were edited, added or removed since `snapshot_of(run, step)`."""
    if not (then := snapshot_of(run, step)) or not then.files:
        return []
    return differences(then, _look(os.getcwd(), sys.path, run.config, then))


def differences(first: Snapshot, second: Snapshot) -> list[str]:
    a, b = ({(name, sha) for _, name, sha in snapshot.files} for snapshot in (first, second))
    return sorted({name for name, _ in a ^ b if name.endswith(".py")})


def warn_of_changes(names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        log.warning(f"the code has changed since this run was trained: {listed}.")


def with_code_of(run: Run, job: Job, step: int | None = None) -> Job:
    """The job, set to import the user's modules from `snapshot_of(run, step)`."""
    if not (snapshot := snapshot_of(run, step)):
        raise UserError(f"{run.path} has no snapshot of its code.\nUse the current code.")
    return with_snapshot(job, snapshot)


def with_snapshot(job: Job, snapshot: Snapshot) -> Job:
    if not snapshot.files:
        return job
    copied = [
        str(copy / Path(path).relative_to(root))
        for path in snapshot.import_paths
        for root, copy in snapshot.copies.items()
        if Path(path).is_relative_to(root)
    ]
    paths = list(dict.fromkeys([*copied, *job.import_paths]))
    return replace(job, import_paths=paths, options={**job.options, _OPTION: str(snapshot.path)})


def snapshot_in_use(job: Job) -> Snapshot | None:
    return _open(Path(job.options[_OPTION])) if _OPTION in job.options else None


def import_code_of(job: Job) -> None:
    """From now on this process imports from the job's snapshot, if it has one."""
    if not (snapshot := snapshot_in_use(job)):
        return
    if not snapshot.is_intact():
        raise UserError(
            f"the code in {snapshot.path} was changed or damaged.\n"
            "Start again with the current code."
        )
    sys.path[:] = dict.fromkeys([*job.import_paths, *sys.path])
    for name in import_from_copies(snapshot.copies):
        log.warning(f"{name} has changed, and was imported before the snapshot could be used.")


def _place(root_index: int) -> str:
    return f".paths/{root_index}" if root_index else "."


def _manifest(snapshot: Snapshot) -> str:
    return json.dumps({key: value for key, value in vars(snapshot).items() if key != "path"})


def _named(snapshot: Snapshot, folder: Path) -> Snapshot:
    return replace(snapshot, path=folder / f"code-{json_sha256(_manifest(snapshot))[:12]}")


def _open(path: Path) -> Snapshot:
    try:
        return Snapshot(path, **json.loads((path / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"cannot read the snapshot of the code in {path}: {error}.\n"
            "Start again with the current code."
        ) from error


def _look(working_dir: str, paths: list[str], config: Node, earlier: Snapshot | None) -> Snapshot:
    """The code as it is now, not yet copied anywhere."""
    folders = own_folders(paths, working_dir)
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
    found, is_complete = find_sources(folders, config)
    files = sorted(_described(found, roots))
    return Snapshot(Path(), list(map(str, roots)), list(map(str, folders)), files, is_complete)


def _described(paths: list[Path], roots: list[Path]) -> Iterator[tuple[int, str, str]]:
    for path in paths:
        index = next(index for index, root in enumerate(roots) if path.is_relative_to(root))
        with suppress(OSError):
            yield index, str(path.relative_to(roots[index])), file_sha256(path)

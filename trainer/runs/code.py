"""Running a job from a snapshot of the user's code. Imports no torch.

A module that is imported from its copy keeps its place: its `__file__` still names the original,
so the data, resources and compiled extensions next to it are found, though they were never copied.
"""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ...general_util import UserError
from ...general_util.user_code import file_in, loaded_file, loaded_source, users_modules
from ..config import Job
from .project import SNAPSHOT_MANIFEST, Modules, Snapshot, open_snapshot, write_snapshot
from .stored_run import StoredRun, find_run


def take_snapshot(job: Job, imported: dict[Path, bytes] | None = None) -> Snapshot:
    """Keep the job's code in its folder, unless it is there already or there is none."""
    if in_use := snapshot_in_use(job):
        return in_use.copied_to(job.folder)
    run = find_run(job.folder)
    return write_snapshot(job, run.snapshot() if run else None, imported or {})


def frozen(job: Job) -> Job:
    """The job with its code as it is now, for running later."""
    return job if snapshot_in_use(job) else with_snapshot(job, take_snapshot(job))


def with_code_of(run: StoredRun, job: Job, step: int | None = None) -> Job:
    """The job, set to import the user's modules from `run.snapshot(step)`."""
    if not (snapshot := run.snapshot(step)):
        raise UserError(f"{run.path} has no snapshot of its code.\nUse the current code.")
    return with_snapshot(job, snapshot)


def with_snapshot(job: Job, snapshot: Snapshot, only: Modules | None = None) -> Job:
    if not snapshot.files:
        return job
    paths = list(dict.fromkeys([*snapshot.copied_import_paths, *job.import_paths]))
    return replace(job, import_paths=paths, snapshot=str(snapshot.path), snapshot_modules=only)


def snapshot_in_use(job: Job) -> Snapshot | None:
    return open_snapshot(Path(job.snapshot)) if job.snapshot else None


def can_see_snapshot(job: Job) -> bool:
    return not job.snapshot or Path(job.snapshot, SNAPSHOT_MANIFEST).exists()


def import_code_of(job: Job) -> None:
    """From now on this process imports from the job's snapshot, if it has one."""
    if finder := _finder_for(job):
        finder.install()


def importing_from(job: Job) -> AbstractContextManager[None]:
    """The same for a while. Other versions of its modules are set aside meanwhile."""
    return finder.installed() if (finder := _finder_for(job)) else nullcontext()


def has_imported_other_code(job: Job) -> bool:
    return bool((finder := _finder_for(job)) and finder.stale_modules())


def _finder_for(job: Job) -> "CopyFinder | None":
    if not (snapshot := snapshot_in_use(job)):
        return None
    if not snapshot.is_intact():
        raise UserError(
            f"the code in {snapshot.path} was changed or damaged.\n"
            "Use the current code, with --code current."
        )
    only = job.snapshot_modules
    files = {path for path, sha in snapshot.checksums.items() if not only or sha in only.values()}
    return CopyFinder(snapshot.copies, snapshot.copied_import_paths, files)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """What runs is the source that one can read: no bytecode is taken, and none is written."""
        return self.source_to_code(self.get_data(self.path), self.path)


@dataclass
class CopyFinder:
    """A finder for `sys.meta_path`."""

    folders: dict[Path, Path]
    """From each folder to its copy."""
    import_paths: list[str]
    """Those among and in the copies."""
    files: Collection[Path]
    """The copies to use. Any other is used only if its original is gone."""

    def __post_init__(self) -> None:
        # A later copy lies inside the first, so it has to match before the first does.
        self._originals = {copy: root for root, copy in reversed(self.folders.items())}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        entries = [each for each in (sys.path if path is None else path) if isinstance(each, str)]
        places = [place for entry in entries for place in self._places_for(entry or os.getcwd())]
        spec = PathFinder.find_spec(name, list(dict.fromkeys(places)), target)
        if not (spec and spec.origin and (source := _mapped(spec.origin, self._originals))):
            return spec
        if Path(spec.origin) not in self.files:
            others = [place for place in entries if not _mapped(place, self._originals)]
            if (current := PathFinder.find_spec(name, others, target)) and current.origin:
                return current
        spec.loader = loader = _Loader(name, spec.origin)
        spec.origin = source
        if spec.submodule_search_locations:
            spec.submodule_search_locations = [os.path.dirname(source)]
            reader = SourceFileLoader(name, source).get_resource_reader
            loader.get_resource_reader = reader  # type: ignore[method-assign]
        return spec

    def _places_for(self, entry: str) -> list[str]:
        """A folder's copy, then the folder itself."""
        original = _mapped(entry, self._originals) or entry
        copy = _mapped(original, self.folders) or _mapped(os.path.realpath(original), self.folders)
        return [copy, original] if copy else [original]

    def stale_modules(self) -> list[str]:
        """If a loaded module is not as its copy, all that have one: they may hold parts of it."""
        copies = {}
        for name in set(users_modules()) - {"__main__", "__mp_main__"}:
            if loaded := loaded_file(name):
                copy = file_in(self.import_paths, name) or _mapped(str(loaded[0]), self.folders)
                if copy and Path(copy) in self.files:
                    copies[name] = Path(copy).read_bytes()
        return list(copies) if any(loaded_source(name) != copies[name] for name in copies) else []

    def install(self) -> None:
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, CopyFinder)]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Afterwards, this process imports the modules that it would have imported before."""
        earlier = [finder for finder in sys.meta_path if isinstance(finder, CopyFinder)]
        if earlier == [self]:
            yield
            return
        added, set_aside = set(self.import_paths) - set(sys.path), _unload(self.stale_modules())
        before = set(sys.modules)
        self.install()
        try:
            yield
        finally:
            sys.path[:] = [path for path in sys.path if path not in added]
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            for finder in earlier:
                finder.install()
            _unload([name for name in set(sys.modules) - before if self._may_hold_copies(name)])
            sys.modules.update(set_aside)
            for name, module in set_aside.items():
                parent, _, child = name.rpartition(".")
                if parent in sys.modules and parent not in set_aside:
                    setattr(sys.modules[parent], child, module)

    def _may_hold_copies(self, name: str) -> bool:
        if loaded := loaded_file(name):
            is_copy = _mapped(str(loaded[1]), self._originals)
            return bool(is_copy or file_in(self.import_paths, name))
        # The search path of a package without `__init__.py` may lead into the copies.
        has_copy = any(os.path.isdir(Path(path, *name.split("."))) for path in self.import_paths)
        return has_copy and getattr(sys.modules[name], "__file__", None) is None


def _unload(names: list[str]) -> dict[str, ModuleType]:
    modules = {name: sys.modules.pop(name) for name in names}
    for name in names:
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:  # `from parent import child` would still find it there.
            vars(sys.modules[parent]).pop(child, None)
    return modules


def _mapped(path: str, places: dict[Path, Path]) -> str | None:
    """The path's counterpart, if it lies in one of the places."""
    for source, destination in places.items():
        if Path(path).is_relative_to(source):
            return str(destination / Path(path).relative_to(source))
    return None

"""Importing modules from copies of their files, while they keep their place.

A module's `__file__` still names the original, so the data, resources and compiled extensions
beside it are found, although they were never copied.
"""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from .modules import file_in, loaded_file, loaded_source


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """What runs is the source that one can read: no bytecode is taken, and none is written."""
        return self.source_to_code(self.get_data(self.path), self.path)


@dataclass
class Copies:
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
        self._places: dict[str, list[str]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        entries = [
            entry for entry in (sys.path if path is None else path) if isinstance(entry, str)
        ]
        places = [place for entry in entries for place in self._places_for(entry or os.getcwd())]
        spec = PathFinder.find_spec(name, list(dict.fromkeys(places)), target)
        if not (spec and spec.origin and (source := _moved(spec.origin, self._originals))):
            return spec
        if Path(spec.origin) not in self.files:
            others = [place for place in entries if not _moved(place, self._originals)]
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
        if entry not in self._places:
            original = _moved(entry, self._originals) or entry
            copy = _moved(original, self.folders) or _moved(
                os.path.realpath(original), self.folders
            )
            self._places[entry] = [copy, original] if copy else [original]
        return self._places[entry]

    def in_the_way(self) -> list[str]:
        """If a loaded module is not as its copy, all that have one: they may hold parts of it."""
        names, differs = [], False
        for name in set(sys.modules) - {"__main__", "__mp_main__"}:
            if loaded := loaded_file(name):
                copy = file_in(self.import_paths, name) or _moved(str(loaded[0]), self.folders)
                if copy and Path(copy) in self.files:
                    names.append(name)
                    with suppress(OSError):
                        differs |= loaded_source(name) != Path(copy).read_bytes()
        return names if differs else []

    def install(self) -> None:
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Copies)]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Afterwards, this process imports the modules that it would have imported before."""
        earlier = [finder for finder in sys.meta_path if isinstance(finder, Copies)]
        if earlier == [self]:
            yield
            return
        added = set(self.import_paths) - set(sys.path)
        set_aside = _unload(self.in_the_way())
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
        """Also a package without `__init__.py`, whose search path leads into them."""
        if loaded := loaded_file(name):
            return bool(_moved(str(loaded[1]), self._originals) or file_in(self.import_paths, name))
        return any(os.path.isdir(Path(path, *name.split("."))) for path in self.import_paths) and (
            getattr(sys.modules[name], "__file__", None) is None
        )


def _unload(names: list[str]) -> dict[str, ModuleType]:
    modules = {name: sys.modules.pop(name) for name in names}
    for name in names:
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:  # `from parent import child` would still find it there.
            vars(sys.modules[parent]).pop(child, None)
    return modules


def _moved(path: str, places: dict[Path, Path]) -> str | None:
    """The path's counterpart, if it lies in one of the places."""
    for source, destination in places.items():
        if Path(path).is_relative_to(source):
            return str(destination / Path(path).relative_to(source))
    return None

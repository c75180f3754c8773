"""Importing modules from copies of their files, while they keep their place.

A module's `__file__` still names the original, so the data, resources and compiled extensions
beside it are found, although they were never copied.
"""

import filecmp
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


class _Finder:
    def __init__(self, copies: dict[Path, Path]) -> None:
        self.copies = copies
        # A later copy lies inside the first, so it has to match before the first does.
        self._originals = {copy: root for root, copy in reversed(copies.items())}
        self._places: dict[str, list[str]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        entries = [
            entry for entry in (sys.path if path is None else path) if isinstance(entry, str)
        ]
        places = [place for entry in entries for place in self._places_for(entry or os.getcwd())]
        spec = PathFinder.find_spec(name, list(dict.fromkeys(places)), target)
        if spec and spec.origin and (source := _moved(spec.origin, self._originals)):
            spec.origin = source
            if spec.submodule_search_locations:
                spec.submodule_search_locations = [os.path.dirname(source)]
                reader = SourceFileLoader(name, source).get_resource_reader
                spec.loader.get_resource_reader = reader  # type: ignore[union-attr]
        return spec

    def _places_for(self, entry: str) -> list[str]:
        """A folder's copy, then the folder itself."""
        if entry not in self._places:
            original = _moved(entry, self._originals) or entry
            copy = _moved(original, self.copies) or _moved(os.path.realpath(original), self.copies)
            self._places[entry] = [copy, original] if copy else [original]
        return self._places[entry]


def _moved(path: str, places: dict[Path, Path]) -> str | None:
    """The path's counterpart, if it lies in one of the places."""
    for source, destination in places.items():
        if Path(path).is_relative_to(source):
            return str(destination / Path(path).relative_to(source))
    return None


def import_from_copies(copies: dict[Path, Path]) -> list[str]:
    """`copies` maps folders to their copies. Returns the changed modules that came too early."""
    finders = [finder for finder in sys.meta_path if isinstance(finder, _Finder)]
    if finders and finders[0].copies == copies:
        return []
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in finders]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(copies))
    early = []
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if name != "__main__" and (copy := _moved(file, copies)):
            with suppress(OSError):
                early += [] if filecmp.cmp(file, copy, shallow=False) else [name]
    return early

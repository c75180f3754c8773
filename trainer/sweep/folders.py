"""Giving each job of a sweep its folder."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ..config.identity import commits, defines_experiment, flatten, identity, is_within
from ..config.job import safe_name
from ..config.schema import Node
from ..storage.inputs import Files, Inputs
from ..storage.run_folder import RECORD, open_run

_READABLE_LENGTH = 80


def distinguishing_keys(config: Node, batch: list[Node], swept: list[str]) -> list[str]:
    """The keys that are no part of a job's experiment, but set it apart from other jobs."""
    flat, own = flatten(config), identity(config)
    keys = {key for key in flat if is_within(key, *swept)}
    for twin in (flatten(other) for other in batch if identity(other) == own):
        keys |= {key for key in flat | twin if flat.get(key) != twin.get(key)}
    return sorted(key for key in keys if not defines_experiment(key) or key in commits(config))


class SweepFolders:
    """A job gets the folder that already holds its experiment, or else a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, dict[Path, tuple[Node, list[str]]]] = defaultdict(dict)
        for record in sorted(root.glob(f"*/{RECORD}")):
            with suppress(UserError):
                run = open_run(record.parent)
                held = flatten(run.config), run.stored.sweep_keys
                keys = identity(run.config)
                for known_as in (keys, Inputs(keys, files=run.stored.files).experiment):
                    self._known[json_sha256(known_as)][run.path] = held

    def folder_for(
        self, config: Node, keys: list[str], overrides: dict[str, str], files: Files | None = None
    ) -> Path:
        """`keys` distinguish the job. Those that a folder has stored count too."""
        flat, own = flatten(config), identity(config)
        twins = self._known[json_sha256(own)]
        moved = self._known[json_sha256(Inputs(own, files=files or {}).experiment)]
        for folder, (other, other_keys) in (twins | moved).items():
            if all(flat.get(key) == other.get(key) for key in [*keys, *other_keys]):
                return folder
        shown = sorted(key for key in overrides if key in self._swept)
        shown = shown or sorted(filter(defines_experiment, overrides))
        readable = safe_name("_".join(f"{key}-{overrides[key]}" for key in shown))
        mark = json_sha256([own, {key: flat.get(key) for key in keys}])
        while (
            folder := self._root / f"{readable[:_READABLE_LENGTH] or 'run'}_{mark[:8]}"
        ) in twins:
            mark = json_sha256(mark)
        twins[folder] = flat, keys
        return folder

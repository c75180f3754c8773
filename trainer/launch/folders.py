"""Naming the folders of runs and sweeps."""

import os
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ...general_util.errors import UserError
from ...general_util.files import json_sha256, write_text
from ...general_util.slurm import own_job_id
from ...general_util.topology import Environment, place_only
from ..config.compose import absolute
from ..config.identity import defines_experiment, flatten, identity, is_within
from ..config.schema import Node
from ..job import safe_name
from ..run_folder import RECORD, open_run
from ..run_record import make_folder

_READABLE_LENGTH = 80


def restart_key(env: Environment) -> tuple[str | None, bool]:
    """What stays the same when SLURM or torchrun starts this job again, and whether one has."""
    restarted = any(
        env.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    )
    if job_id := own_job_id(env):
        return f"slurm {job_id}", restarted
    if run_id := env.get("TORCHELASTIC_RUN_ID"):
        return f"torchrun {run_id} {env.get('MASTER_PORT') if run_id == 'none' else ''}", restarted
    return None, False


def choose_folder(cfg: DictConfig, asked: Any, title: str, overrides: list[str]) -> Path:
    """The folder asked for, or a new one under outputs/. A restarted job gets the one it had."""
    key, restarted = restart_key(os.environ)
    mark = json_sha256([key, overrides])[:6] if key else os.urandom(3).hex()
    outputs = absolute("outputs")
    if not asked:
        earlier = sorted(outputs.glob(f"*_{title}_{mark}")) if restarted else []
        return max(earlier, default=outputs / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{title}_{mark}")
    if key and "${now:" in repr(cfg):
        note = outputs / f".folder-{mark}"
        if restarted and note.exists():
            return Path(note.read_text(encoding="utf-8"))
        if place_only(os.environ).rank == 0:
            make_folder(outputs)
            write_text(note, str(absolute(asked)))
    return absolute(asked)


def telling_keys(config: Node, batch: list[Node], swept: list[str]) -> list[str]:
    """The keys that are no part of a job's experiment, yet set it apart in its sweep."""
    flat, own = flatten(config), identity(config)
    keys = {key for key in flat if is_within(key, *swept)}
    for twin in (flatten(other) for other in batch if identity(other) == own):
        keys |= {key for key in flat | twin if flat.get(key) != twin.get(key)}
    return sorted(key for key in keys if not defines_experiment(key))


class SweepFolders:
    """Gives each job of a sweep its folder: the one that holds its experiment, or a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, dict[Path, tuple[Node, list[str]]]] = defaultdict(dict)
        for record in sorted(root.glob(f"*/{RECORD}")):
            with suppress(UserError):
                run = open_run(record.parent)
                held = flatten(run.config), run.record.get("sweep_keys", [])
                self._known[json_sha256(identity(run.config))][run.path] = held

    def folder_for(self, config: Node, keys: list[str], overrides: dict[str, str]) -> Path:
        """`keys` are the job's telling keys. A folder's own count too, from whichever command."""
        flat, own = flatten(config), identity(config)
        twins = self._known[json_sha256(own)]
        for folder, (other, other_keys) in twins.items():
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

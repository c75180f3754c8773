"""Naming the folders of runs and sweeps."""

import os
from datetime import datetime
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.files import json_sha256
from ...general_util.slurm import own_job_id
from ...general_util.topology import Environment
from ..config.compose import absolute
from ..config.identity import defines_experiment, flatten, identity, is_within
from ..config.schema import Node
from ..job import safe_name
from ..run_folder import RECORD, open_run

_READABLE_LENGTH = 80
# These change a run's bits but not its identity, so in a sweep they always get a folder each.
_NUMERICAL = ("trainer.precision", "trainer.micro_batch_size")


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


def default_folder(title: str, overrides: list[str]) -> Path:
    """A new folder under outputs/, or for a restarted job the one that it had."""
    key, restarted = restart_key(os.environ)
    ending = f"{title}_{json_sha256([key, overrides])[:6] if key else os.urandom(3).hex()}"
    outputs = absolute("outputs")
    if restarted and (earlier := sorted(outputs.glob(f"*_{ending}"))):
        return earlier[-1]
    return outputs / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{ending}"


class SweepFolders:
    """Gives each job of a sweep its folder: the one that holds its experiment, or a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, list[Path]] = {}
        for record in sorted(root.glob(f"*/{RECORD}")):
            try:
                mark = self._mark(open_run(record.parent).config)
            except UserError:
                continue
            self._known.setdefault(mark, []).append(record.parent)

    def _mark(self, config: Node) -> str:
        """Keys such as the length or the engine tell jobs apart only where they are swept."""
        flat = flatten(config)
        extra = {key: flat[key] for key in flat if is_within(key, *self._swept, *_NUMERICAL)}
        extra = {key: value for key, value in extra.items() if value is not None}
        return json_sha256({**extra, **identity(config)})

    def folder_for(self, config: Node, overrides: dict[str, str]) -> Path:
        mark = self._mark(config)
        keys = sorted(key for key in overrides if key in self._swept)
        keys += sorted(k for k in overrides if k not in keys and defines_experiment(k))
        readable = safe_name("_".join(f"{key}-{overrides[key]}" for key in keys))
        named = self._root / f"{readable[:_READABLE_LENGTH] or 'run'}_{mark[:8]}"
        holders = self._known.setdefault(mark, [named])
        return named if named in holders else holders[0]

"""Choosing the folder of a run or a sweep."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ...general_util.distributed.slurm import own_job_id
from ...general_util.distributed.topology import Environment, place_only
from ...general_util.files import json_sha256, write_text
from ..config.compose import absolute
from ..config.secret_overrides import hidden_words
from ..storage.record_writer import make_folder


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
    mark = json_sha256([key, hidden_words(overrides)])[:6] if key else os.urandom(3).hex()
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

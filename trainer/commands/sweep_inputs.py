"""The code, files, Hub models, data and date that all jobs of a sweep get as they first were."""

import os
import re
import time
from dataclasses import replace
from datetime import date
from pathlib import Path

from ...general_util.distributed.slurm import own_job_id
from ...general_util.files import json_sha256, write_text
from ..config.identity import flatten
from ..config.job import Job
from ..config.schema import Node
from ..runs import code, pinning
from ..runs.modules import code_named
from ..runs.pinning import Files
from ..runs.resuming import requeued_job_id
from ..runs.run_folder import make_folder
from .start import is_submitted

# A model, or one inside it, chooses the tokenizer and the default length of a text.
_SHAPES_DATA = re.compile(
    r"(data|task)\..*|init_from|init_skip"
    r"|model\.(.*\.)?(_target_|_args_.*|name|\w*path|revision|subfolder)"
)


class FrozenInputs:
    def __init__(self, root: Path) -> None:
        # A requeued batch script runs its command again, and finds its snapshot by this name.
        self._folder = root / ".code" / (own_job_id(os.environ) or "")
        # Each command describes the data anew: it may have been repaired after all jobs failed.
        earlier = self._folder.glob("data-*") if requeued_job_id() else ()
        self._data_folder = max(earlier, default=self._folder / f"data-{time.time_ns()}")
        self._date_file = root / ".code" / "date"
        self._snapshot: code.Snapshot | None = None
        self._commits: dict[str, str] = {}
        self._files: dict[tuple[str, str], dict[str, str]] = {}

    def with_commits(self, config: Node, is_launched_here: bool) -> Node:
        is_asked = is_launched_here and not is_submitted(Job("train", config))
        return pinning.with_commits(config, self._commits) if is_asked else config

    def files_of(self, config: Node) -> Files:
        found = pinning.files_of(Job("train", {**config, "run_dir": str(self._folder)}))
        return {key: self._files.setdefault((key, f["path"]), f) for key, f in found.items()}

    def data_file(self, config: Node) -> str:
        """Jobs must find the same data if they agree in all the keys that may shape it."""
        shaping = {k: str(v) for k, v in flatten(config).items() if _SHAPES_DATA.fullmatch(k)}
        mark = json_sha256(shaping)
        return str(self._data_folder / mark)

    def with_code(self, jobs: list[Job]) -> list[Job]:
        """And with the date, for chat templates. The first call takes the snapshot."""
        if jobs[0].settings.dist.dry_run:
            return jobs
        self._snapshot = self._snapshot or self._take_snapshot(jobs)
        if not self._date_file.exists():  # It also holds for jobs that a later command adds.
            make_folder(self._date_file.parent)
            write_text(self._date_file, date.today().isoformat())
        first_day = self._date_file.read_text(encoding="utf-8").strip()
        jobs = [replace(job, date=job.date or first_day) for job in jobs]
        return [code.with_snapshot(job, self._snapshot) for job in jobs]

    def _take_snapshot(self, jobs: list[Job]) -> code.Snapshot:
        if requeued_job_id() and (earlier := sorted(self._folder.glob("code-*"))):
            return code.open_snapshot(earlier[0])
        names = sorted({name for job in jobs for name in code_named(job.config)})
        config = {**jobs[0].config, "imports": names, "run_dir": str(self._folder)}
        return code.take_snapshot(replace(jobs[-1], config=config, snapshot=None))

"""What a sweep gives each of its jobs: a folder, a mark while it waits, and frozen inputs."""

import os
import re
import time
from collections import defaultdict
from dataclasses import replace
from datetime import date
from pathlib import Path

from ...general_util.distributed.slurm import current_job_id
from ...general_util.files import json_sha256, write_text
from ...general_util.logger import in_notebook
from ..config.identity import commits, defines_experiment, flatten, identity, is_within
from ..config.job import Job, safe_name
from ..config.schema import Node
from ..config.targets import keys_bound_to_process
from ..runs import code, pinning
from ..runs.project import code_named
from ..runs.resuming import planned_steps, requeued_job_id
from ..runs.run_folder import RECORD, make_folder, read_queued, record_queued
from ..runs.stored_run import find_run

_READABLE_LENGTH = 80
# A model, or one inside it, chooses the tokenizer and the default length of a text.
_SHAPES_DATA = re.compile(
    r"(data|task)\..*|init_from|init_skip"
    r"|model\.(.*\.)?(_target_|_args_.*|name|\w*path|revision|subfolder)"
)


def stays_in_process(job: Job) -> bool:
    """Where no child could build it, or show its progress in a notebook."""
    dist, at_once = job.settings.dist, job.settings.sweep.parallel or 1
    is_alone = dist.name == "vanilla" and (dist.nproc or 1) == 1 and at_once == 1
    return bool(keys_bound_to_process(job.config)) or (is_alone and in_notebook())


def distinguishing_keys(config: Node, batch: list[Node], swept: list[str]) -> list[str]:
    """The keys that are no part of a job's experiment, but set it apart from other jobs."""
    flat, experiment = flatten(config), identity(config)
    keys = {key for key in flat if is_within(key, *swept)}
    for twin in (flatten(other) for other in batch if identity(other) == experiment):
        keys |= {key for key in flat | twin if flat.get(key) != twin.get(key)}
    return sorted(key for key in keys if not defines_experiment(key) or key in commits(config))


class SweepFolders:
    """A job gets the folder that already holds its experiment, or else a new one."""

    def __init__(self, root: Path, swept: list[str]) -> None:
        self._root, self._swept = root, swept
        self._known: dict[str, dict[Path, tuple[Node, list[str]]]] = defaultdict(dict)
        for record in sorted(root.glob(f"*/{RECORD}")):
            if run := find_run(record.parent):
                held = flatten(run.config), run.stored.sweep_keys
                keys = identity(run.config)
                for known_as in (keys, pinning.Inputs(keys, files=run.stored.files).experiment):
                    self._known[json_sha256(known_as)][run.path] = held

    def folder_for(
        self, config: Node, keys: list[str], overrides: Node, files: pinning.Files | None = None
    ) -> Path:
        """`keys` distinguish the job. Those that a folder has stored count too."""
        flat, experiment = flatten(config), identity(config)
        twins = self._known[json_sha256(experiment)]
        moved = self._known[json_sha256(pinning.Inputs(experiment, files=files or {}).experiment)]
        for folder, (other, other_keys) in (twins | moved).items():
            if all(flat.get(key) == other.get(key) for key in [*keys, *other_keys]):
                return folder
        shown = sorted(key for key in overrides if key in self._swept)
        shown = shown or sorted(filter(defines_experiment, overrides))
        name = safe_name("_".join(f"{key}-{overrides[key]}" for key in shown))[:_READABLE_LENGTH]
        mark = json_sha256([experiment, {key: flat.get(key) for key in keys}])
        while (folder := self._root / f"{name or 'run'}_{mark[:8]}") in twins:
            mark = json_sha256(mark)
        twins[folder] = flat, keys
        return folder


def mark_as_queued(job: Job) -> None:
    """So that `status` and reports show the job before it starts."""
    if job.settings.dist.dry_run:
        return
    run, earlier = find_run(job.folder), read_queued(job.folder)
    if run and run.status == "finished" and planned_steps(run, job) == run.stored.total_steps:
        return  # It will only compare its data.
    # Whether an earlier SLURM job still waits is found out on submitting.
    if not (earlier and earlier.slurm_job and job.settings.dist.name == "slurm"):
        record_queued(job.folder, job.config)


class FrozenInputs:
    """The code, files, Hub models, data and date, which all jobs get as they first were."""

    def __init__(self, root: Path) -> None:
        # A requeued batch script runs its command again, and finds its snapshot by this name.
        self._folder = root / ".code" / (current_job_id(os.environ) or "")
        # Each command describes the data anew: it may have been repaired after all jobs failed.
        earlier = self._folder.glob("data-*") if requeued_job_id() else ()
        self._data_folder = max(earlier, default=self._folder / f"data-{time.time_ns()}")
        self._date_file = root / ".code" / "date"
        self._snapshot: code.Snapshot | None = None
        self.commits: dict[str, str] = {}
        self._files: dict[tuple[str, str], dict[str, str]] = {}

    def files_of(self, config: Node) -> pinning.Files:
        found = pinning.files_of(Job("train", {**config, "run_dir": str(self._folder)}))
        return {key: self._files.setdefault((key, f["path"]), f) for key, f in found.items()}

    def data_file(self, config: Node) -> str:
        """Jobs must find the same data if they agree in all the keys that may shape it."""
        shaping = {k: str(v) for k, v in flatten(config).items() if _SHAPES_DATA.fullmatch(k)}
        return str(self._data_folder / json_sha256(shaping))

    def with_code(self, jobs: list[Job]) -> list[Job]:
        """And with the date, for chat templates. The first call takes the snapshot."""
        if jobs[0].settings.dist.dry_run:
            return jobs
        if not self._snapshot and requeued_job_id() and (kept := [*self._folder.glob("code-*")]):
            self._snapshot = code.open_snapshot(min(kept))
        elif not self._snapshot:
            names = sorted({name for job in jobs for name in code_named(job.config)})
            config = {**jobs[0].config, "imports": names, "run_dir": str(self._folder)}
            self._snapshot = code.take_snapshot(replace(jobs[-1], config=config, snapshot=None))
        if not self._date_file.exists():  # It also holds for jobs that a later command adds.
            make_folder(self._date_file.parent)
            write_text(self._date_file, date.today().isoformat())
        first_day = self._date_file.read_text(encoding="utf-8").strip()
        jobs = [replace(job, date=job.date or first_day) for job in jobs]
        # This process keeps the modules that it has imported, which may be older than their files.
        return [j if stays_in_process(j) else code.with_snapshot(j, self._snapshot) for j in jobs]

"""The code, files, Hub models and data that all jobs of a sweep get as they first were."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ...general_util.distributed.slurm import own_job_id
from ...general_util.files import json_sha256
from ..attempts import pinning
from ..attempts.resuming import requeued_job_id
from ..config.identity import flatten
from ..config.job import CONFIG_FILES, Job
from ..config.schema import Node
from ..launch.start import is_submitted
from ..storage import code, provenance
from ..storage.inputs import Files
from ..storage.modules import code_named

# A model, or one inside it, chooses the tokenizer and the default length of a text.
_SHAPES_DATA = re.compile(
    r"(data|task)\..*|init_from"
    r"|model\.(.*\.)?(_target_|_args_.*|name|\w*path|revision|subfolder)"
)


class FrozenInputs:
    def __init__(self, root: Path) -> None:
        # A requeued batch script runs its command again, and finds its snapshot by this name.
        self._folder = root / ".code" / (own_job_id(os.environ) or "")
        self._snapshot: code.Snapshot | None = None
        self._commits: dict[str, str] = {}
        self._files: dict[tuple[str, str], dict[str, str]] = {}

    def with_commits(self, config: Node, is_launched_here: bool) -> Node:
        is_asked = is_launched_here and not is_submitted(Job("train", config))
        return pinning.with_commits(config, self._commits) if is_asked else config

    def files_of(self, config: Node) -> Files:
        found = pinning.files_of(Job("train", {**config, "run_dir": str(self._folder)}))
        return {key: self._files.setdefault((key, f["path"]), f) for key, f in found.items()}

    def options_for(self, config: Node, files: Files) -> Node:
        """Jobs must find the same data if they agree in all the keys that may shape it."""
        shaping = {k: str(v) for k, v in flatten(config).items() if _SHAPES_DATA.fullmatch(k)}
        mark = json_sha256(shaping)
        return {pinning.SWEEP_FILES: files, pinning.SWEEP_DATA: str(self._folder / f"data-{mark}")}

    def with_code(self, jobs: list[Job]) -> list[Job]:
        """The first call takes the snapshot."""
        if jobs[0].settings.dist.dry_run:
            return jobs
        self._snapshot = self._snapshot or self._take_snapshot(jobs)
        return [code.with_snapshot(job, self._snapshot) for job in jobs]

    def _take_snapshot(self, jobs: list[Job]) -> code.Snapshot:
        if requeued_job_id() and (earlier := sorted(self._folder.glob("code-*"))):
            return code.open_snapshot(earlier[0])
        for description in self._folder.glob("data-*"):  # Of an earlier command.
            description.unlink(missing_ok=True)
        names = sorted({name for job in jobs for name in code_named(job.config)})
        config = {**jobs[0].config, "imports": names, "run_dir": str(self._folder)}
        options = {CONFIG_FILES: jobs[-1].options[CONFIG_FILES]}
        return provenance.freeze_code(replace(jobs[0], config=config, options=options))

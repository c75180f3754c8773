"""A live run's folder. Rank 0 claims it and writes it; on other ranks the writes do nothing."""

import json
import os
import platform
import shlex
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime
from importlib import metadata
from typing import Any, BinaryIO

from PIL.Image import Image

from ...general_util import RunError, UserError, log, replacing
from ...general_util.distributed.failure import INTERRUPTED, MISTAKE, Failure
from ...general_util.distributed.slurm import current_job_id
from ...general_util.distributed.world import World
from ...general_util.files import remove_abandoned
from ...general_util.logger import logging_to
from ...general_util.user_code import note_sources
from ..config import Job
from ..config.identity import teachers
from ..runs import (
    Checkpoint,
    Record,
    RecordWriter,
    StoredRun,
    code,
    finite_or_none,
    pinning,
    resuming,
    run_folder,
    trust,
)
from ..runs.checkpoint import newest_usable, set_aside_later
from ..runs.metrics import Picture, pictures_in
from ..runs.project import ImportedModules, reachable_modules
from ..runs.run_folder import CONFIG, LOCK, METRICS, MIRROR
from ..runs.stored_run import record_death
from .parts import TrainingParts

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_VERSIONS = {"python": platform.python_version()}  # On import: once for all jobs of a sweep.
for _package in _PACKAGES.split():
    with suppress(metadata.PackageNotFoundError):
        _VERSIONS[_package] = metadata.version(_package)
_RECORD_INTERVAL_S = 5.0


class RunFiles:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        """`cleanup` outlasts the process groups, so a failure is recorded under the claim."""
        self.job, self._cleanup = job, cleanup
        self.earlier: StoredRun | None = None
        self.record = Record()
        """As the attempt found it."""
        self.logger: Any = None
        snapshot = code.snapshot_in_use(job)
        folders = [*job.import_paths, *(snapshot.import_paths if snapshot else ())]
        note_sources()
        self.modules = ImportedModules(job.config, folders)
        self._writer: RecordWriter | None = None
        self._metrics: BinaryIO | None = None

    def agree_on_job(self, world: World) -> None:
        """All follow rank 0, whose clock named the folder; only where things are may differ."""
        first, config = world.broadcast(self.job), self.job.config
        if world.size > 1:  # Compared before building, where other code may fail or hang.
            # Rank 0 reads the model's starting weights for all, but each rank reads its teacher's.
            unread = [] if teachers(config) else ["init_from"]
            files = pinning.files_of(self.job, but=unread)
            inputs = pinning.Inputs.of_config(config, files, code=reachable_modules(config))
            _compare_ranks(inputs, first, world)
        local = {group: config[group] for group in ("data", "dist")}
        self.job = replace(first, config=first.config | local)

    def compare_imported(self, world: World) -> None:
        """After building, for the modules that no import statement names."""
        if world.size > 1:
            _compare_ranks(pinning.Inputs(code=self.modules.so_far()), self.job, world)

    def claim(self) -> None:
        run_folder.make_folder(folder := self.job.folder)
        resuming.earlier_run(self.job)  # Refuse a stranger's folder before leaving a lock in it.
        self._cleanup.enter_context(run_folder.claim(folder))
        self._claimed = os.stat(folder)  # The open lock keeps its number from being reused.
        self._cleanup.callback(self._remove_if_empty)

    def open(self) -> tuple[StoredRun | None, bool]:
        """The folder's earlier run, and whether it has the job's results already."""
        self.earlier = earlier = resuming.earlier_run(self.job)
        self.record = earlier.stored if earlier else self.record
        self._writer = RecordWriter(self.job.folder, self.record)
        return earlier, earlier is not None and resuming.has_results(earlier, self.job)

    def starting_checkpoint(self) -> Checkpoint | None:
        """Also pins the files that the job will read, and refuses those that have changed."""
        stored = self.record if self.earlier else None
        checkpoint = newest_usable(self.job.folder, stored.checkpoint_step) if stored else None
        resumes = bool(checkpoint and checkpoint.progress["step"])
        self._pinned = pinning.checked(self.job, stored, resumes)
        return checkpoint

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.stat(self.job.folder), self._claimed)
        return False

    def check_in_place(self) -> None:
        """Writing by its old path would start a second folder, or spoil another run's."""
        if self._writer and not (self._is_in_place() and (self.job.folder / CONFIG).exists()):
            raise RunError(
                f"the run folder {self.job.folder} was moved or deleted during the run.\n"
                "If it was moved, go on there with: anyrank resume FOLDER"
            )

    def begin(self, world: World, parts: TrainingParts) -> None:
        """The first writes to the folder."""
        job, progress, length = self.job, parts.progress, parts.length
        self._progress, self._length, self._objective = progress, length, parts.objective
        self._begun_at = self._recorded_at = time.monotonic()
        name = f"train-rank{world.rank}.log" if world.rank else "train.log"
        with suppress(OSError):  # Another node may not see the folder.
            self._cleanup.enter_context(logging_to(job.folder / name))
        if not self._writer:
            return
        if not self.earlier:  # A run that goes on is compared with its own record.
            pinning.check_sweeps_data(job, asdict(parts.info))
        elif not job.is_rebuilding:
            resuming.warn_of_changed_code(self.earlier, job)
        set_aside_later(job.folder, progress.step)
        remove_abandoned(job.folder)
        where = {"world_size": world.size, "engine": job.settings.engine_name}
        attempt = self._describe_attempt(world) | where | asdict(parts.choices)
        self._writer.write_config(job.config)
        if not job.is_rebuilding:  # That is a scratch copy.
            trust.remember(job.folder, [attempt])
        self._writer.update(
            **where,
            parameters=parts.parameters,
            choices=asdict(parts.choices),
            data=asdict(parts.info),
            files=self._pinned,
            format_version=run_folder.FORMAT_VERSION,
            status="running",
            error=None,
            out_of_time=False,
            steps_per_epoch=length.steps_per_epoch,
            total_steps=length.total_steps,
            sweep_keys=sorted({*self.record.sweep_keys, *(job.sweep_keys or ())}),
            rungs=[rung for rung in self.record.rungs if rung["step"] <= progress.step],
            attempts=[*self.record.attempts, attempt],
        )
        run_folder.remove_queued(job.folder)
        # What came after the checkpoint is dropped, since training is about to write it again.
        for picture in pictures_in(job.folder):
            if picture.step > progress.step:
                picture.path_in(job.folder).unlink()
        file = self._cleanup.enter_context((job.folder / METRICS).open("a+b", buffering=0))
        if os.fstat(file.fileno()).st_size < (size := progress.metrics_bytes):
            log.warning(f"{METRICS} has been cut short. The lines that it has lost stay missing.")
            file.seek(0)
            size = file.read().rfind(b"\n") + 1
        progress.metrics_bytes, self._metrics = file.truncate(size), file

    def _describe_attempt(self, world: World) -> dict[str, Any]:
        """Also writes the user's code and its uncommitted changes into the run folder."""
        job, mesh, modules = self.job, world.mesh, self.modules.so_far()
        snapshot = code.take_snapshot(job, self.modules.sources)
        commit, _, diff = snapshot.git_state.partition(b"\n")
        if diff_file := f"uncommitted-{len(self.record.attempts) + 1}.diff" if diff else None:
            (job.folder / diff_file).write_bytes(diff)
        return {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": shlex.join(job.command),
            "working_dir": job.working_dir,
            "code_sha256": snapshot.sha256,
            "code_dir": snapshot.path.name if snapshot.files else None,
            "modules": modules,
            "definitions": self.modules.definitions.checksums,
            "git_commit": commit.decode(errors="replace") or None,
            "git_diff": diff_file,
            "versions": _VERSIONS,
            "start_step": self._progress.step,
            "total_steps": self._length.total_steps,
            "hosts": list(dict.fromkeys(world.hosts)),
            "launcher": world.topology.launcher,
            "device": world.device.type,
            "slurm_job": current_job_id(os.environ),
            # What may differ between attempts, and is needed to rebuild their steps.
            "settings": {key: job.config[key] for key in ("trainer", "engine", "tensor_plan")},
            "mesh": {"tensor_parallel": mesh.tensor, "pipeline_parallel": mesh.pipeline},
        }

    def write_line(self, metrics: dict[str, float]) -> None:
        if not self._metrics:
            return
        self.check_in_place()
        step = self._progress.step
        line = {"step": step, "epoch": self._length.epoch_of(step), **_as_json(metrics)}
        rest = encoded = json.dumps(line).encode() + b"\n"
        try:
            while rest:  # A write that is cut short does not say why, but the next one does.
                rest = rest[self._metrics.write(rest) :]
        except OSError as error:
            raise RunError(f"cannot write {self._metrics.name}: {error}\nMake room.") from error
        self._progress.metrics_bytes += len(encoded)
        if self.logger:
            self.logger.log(step, dict(metrics))
        if time.monotonic() - self._recorded_at > _RECORD_INTERVAL_S:
            self.update_record()

    def write_picture(self, name: str, image: Image) -> None:
        self.check_in_place()
        path = Picture(self._progress.step, name).path_in(self.job.folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            image.save(scratch, "png")
        self.logger.log_image(self._progress.step, name, path)

    def update_record(self, **fields: Any) -> None:
        if not self._writer:
            return
        self.check_in_place()
        progress, self._recorded_at = self._progress, time.monotonic()
        self._writer.record.attempts[-1] |= {
            "seconds": round(self._recorded_at - self._begun_at, 3),
            "modules": self.modules.so_far(),  # A step may import more.
        }
        if "status" in fields:
            self._writer.record.attempts[-1]["definitions"] = self.modules.unchanged_definitions()
        self._writer.update(
            step=progress.step,
            epoch=self._length.epoch_of(progress.step),
            metrics=_as_json(progress.metrics),
            optimized_metric=self._objective.metric,
            optimized_mode=self._objective.mode,
            best_step=progress.best_step,
            best_value=finite_or_none(progress.best_value),
            stale_evaluations=progress.stale_evaluations,
            **fields,
        )

    def record_rung(
        self, metrics: dict[str, float], forecast: dict[str, float], **judged_by: Any
    ) -> None:
        step, scores = self._progress.step, {"metrics": metrics, "forecast": forecast}
        rung = {"step": step, **{key: _as_json(scores[key]) for key in scores}, **judged_by}
        self.update_record(rungs=[*(r for r in self.record.rungs if r["step"] < step), rung])

    def close(self) -> None:
        """Nothing is written any more, not even a failure."""
        self._writer = None

    def record_failure(self, failure: Failure, rank: int) -> None:
        # A mistake before the first step leaves nothing behind, except in a sweep's table.
        unrecorded = [INTERRUPTED] if self.job.in_sweep else [INTERRUPTED, MISTAKE]
        if rank > 0:
            record_death(self.job.folder, failure.message)
        elif not (self._writer and self._is_in_place()):
            return
        elif self._metrics or failure.restart:
            self._writer.fail(failure.message, "interrupted" if failure.restart else "failed")
        elif not self.earlier and failure.status not in unrecorded:
            with suppress(OSError):
                self._writer.write_config(self.job.config)
                trust.remember(self.job.folder, [])
            self._writer.fail(failure.message)

    def _remove_if_empty(self) -> None:
        if self._is_in_place() and set(os.listdir(self.job.folder)) <= {LOCK, MIRROR}:
            shutil.rmtree(self.job.folder, ignore_errors=True)


def _as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: finite_or_none(value) for name, value in metrics.items()}


def _compare_ranks(inputs: pinning.Inputs, job: Job, world: World) -> None:
    first, *others = world.gather(inputs)
    for rank, other in enumerate(others, 1):
        found = pinning.differences(first, other)
        code = [] if job.settings.allow_changed_code else found.code
        for what, names in (("experiments", found.config), ("code", code), ("files", found.files)):
            if names:
                raise UserError(
                    f"ranks 0 and {rank} have different {what}: {pinning.some_of(names)}.\n"
                    "Give every node the same command and files. If only code differs that cannot "
                    "alter the results, add allow_changed_code=true."
                )

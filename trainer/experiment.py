"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace

import torch

from ..general_util.errors import UserError
from ..general_util.lifeline import INTERRUPTED, MISTAKE, Failure
from ..general_util.logger import get_child_logger, logging_to
from ..general_util.slurm import own_job_id
from ..general_util.world import World
from . import resuming
from .assembly import assemble
from .checkpointing import Checkpoints, set_aside_later
from .config.identity import differences, identity
from .consensus import Consensus
from .display import format_metrics
from .engines.base import AUTOCAST_TYPES
from .job import Job
from .loop import run_loop
from .provenance import describe_attempt
from .records import Records
from .run_folder import LOCK, WEIGHTS, Run, claim, read_history
from .run_record import RunRecord, make_folder, record_death
from .runtime import torch_switches
from .schedules import build_schedule, depends_on_length
from .stopping import Reason, StopRequests
from .targets import build
from .weights import write_weights

log = get_child_logger("train")


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        """`cleanup` outlasts the groups, so the folder is held until a failure is recorded."""
        self.job, self._requests, self._cleanup = job, requests, cleanup
        self._earlier: Run | None = None
        self._record: RunRecord | None = None
        """Rank 0's, once it holds the folder."""
        self._has_begun = False

    def run(self, world: World) -> int:
        self._world = world
        self._agree_on_job()
        if not self._open_folder():
            return 0
        with torch_switches(self.job.settings.trainer, world):
            self._parts = assemble(self.job, world, self._earlier.record if self._earlier else {})
            return self._train()

    def record_failure(self, failure: Failure, rank: int) -> None:
        # A mistake before the first step leaves nothing behind, except in a sweep's table.
        unrecorded = [INTERRUPTED] if self.job.in_sweep else [INTERRUPTED, MISTAKE]
        if rank > 0:
            record_death(self.job.folder, failure.message)
        elif self._record and self._has_begun:
            self._record.fail(failure.message)
        elif self._record and not self._earlier and failure.status not in unrecorded:
            with suppress(OSError):
                self._record.write_config(self.job.config)
            self._record.fail(failure.message)
        if self._record and os.listdir(self.job.folder) == [LOCK]:
            with suppress(OSError):
                (self.job.folder / LOCK).unlink()
                self.job.folder.rmdir()

    def _agree_on_job(self) -> None:
        """All follow rank 0, whose clock named the folder; only where things are may differ."""
        first, own = self._world.broadcast(self.job), self.job
        if changes := differences(identity(first.config), identity(own.config)):
            raise UserError(
                f"ranks 0 and {self._world.rank} were given different experiments "
                f"({'; '.join(changes)}).\nStart every rank with the same command."
            )
        local = {"data": own.config["data"], "dist": own.config["dist"]}
        self.job = replace(first, config={**first.config, **local})

    def _open_folder(self) -> bool:
        """False if there is nothing to do."""
        job, complete = self.job, False
        if self._world.rank == 0:
            make_folder(job.folder)
            resuming.earlier_run(job)  # Refuse a stranger's folder before leaving a lock in it.
            self._cleanup.enter_context(claim(job.folder))
            self._earlier = run = resuming.earlier_run(job)
            self._record = RunRecord(job.folder, run.record if run else None)
            if run and (complete := resuming.is_complete(run, job)):
                log.info(resuming.describe_complete(run))
        self._earlier, complete = self._world.broadcast((self._earlier, complete))
        if self._earlier:
            self.job = replace(job, config=resuming.continued_config(job.config, self._earlier))
        return not complete

    def _train(self) -> int:
        settings, world, progress = self.job.settings, self._world, self._parts.progress
        self._requests.is_training = True
        world.barrier()  # From here on every rank saves before it stops, and none has a mistake.
        logger = None
        if self._record and settings.logger:
            offered = {"run_dir": self.job.folder, "start_step": progress.step}
            logger = build(settings.logger, "logger", **offered, config=self.job.config)
        self._begin()
        length, every = self._parts.length, settings.trainer.log_every
        records = Records(
            world, progress, length, self._parts.objective, every, self._record, logger
        )
        checkpoints = Checkpoints(
            self.job.folder, self._parts.engine, records, self._parts.parameters
        )
        consensus = Consensus(world, self._requests, checkpoints.is_overdue)
        schedule = build_schedule(settings.scheduler, length.steps_per_epoch, length.total_steps)
        with (
            closing(records),
            closing(self._parts.feed.batches(progress.step, length.total_steps)) as batches,
            self._profiling() as after_step,
            _naming_autocast(self._parts.choices.precision),
        ):
            parts = (self._parts.held_out, schedule, length, records, checkpoints, consensus)
            finished = run_loop(self._parts.engine, batches, *parts, after_step)
        if finished:
            self._finish(records)
        elif world.rank == 0:
            self._leave_interrupted(records, consensus.reason)
        return 0 if finished else INTERRUPTED

    def _begin(self) -> None:
        """The first writes to the folder."""
        job, world, choices, step = (
            self.job,
            self._world,
            self._parts.choices,
            self._parts.progress.step,
        )
        name = f"train-rank{world.rank}.log" if world.rank else "train.log"
        with suppress(OSError):  # Another node may not see the folder.
            self._cleanup.enter_context(logging_to(job.folder / name))
        if record := self._record:
            set_aside_later(job.folder, step)
            attempts, telling = record.content["attempts"], job.options.get("sweep_keys", [])
            where = {"world_size": world.size, "engine": job.settings.engine_name}
            attempt = describe_attempt(job, len(attempts) + 1) | where | asdict(choices)
            attempt |= {
                "start_step": step,
                "hosts": list(dict.fromkeys(world.hosts)),
                "launcher": world.topology.launcher,
                "device": world.device.type,
                "slurm_job": own_job_id(os.environ),
            }
            record.write_config(job.config)
            self._has_begun = True
            record.update(
                **where,
                status="running",
                error=None,
                parameters=self._parts.parameters,
                steps_per_epoch=self._parts.length.steps_per_epoch,
                total_steps=self._parts.length.total_steps,
                optimized_metric=self._parts.objective.metric,
                optimized_mode=self._parts.objective.mode,
                choices=asdict(choices),
                sweep_keys=sorted({*record.content.get("sweep_keys", []), *telling}),
                data=asdict(self._parts.info),
                attempts=[*attempts, attempt],
            )
        self._introduce()

    def _introduce(self) -> None:
        settings, world, choices = self.job.settings, self._world, self._parts.choices
        log.info(
            f"{self.job.title}: {self._parts.parameters:,} parameters, "
            f"{self._parts.length.total_steps:,} steps of {settings.trainer.batch_size} samples, "
            f"in {self.job.folder}"
        )
        log.info(
            f"{world.size} × {world.device.type}, engine {settings.engine_name}, "
            f"{choices.precision}, {choices.layout}, micro-batches of {choices.micro_batch_size}, "
            f"threads {choices.threads}"
        )
        if not self._earlier:
            return
        stored = self._earlier.record
        if self._parts.progress.step:
            log.info(f"Resuming from step {self._parts.progress.step}.")
        else:
            log.warning("the last attempt ended before its first checkpoint; starting from step 0.")
        if settings.trainer.micro_batch_size is None and not settings.trainer.bitwise:
            was, size = stored["choices"]["micro_batch_size"], choices.micro_batch_size
            log.info(f"The default trainer.micro_batch_size is derived again: {was}, now {size}.")
            if was != size:
                log.warning(
                    "dropout and BatchNorm now see other batches than in an unbroken run. "
                    f"trainer.micro_batch_size={was} keeps them."
                )
        before, now = stored["total_steps"], self._parts.length.total_steps
        if before != now and depends_on_length(settings.scheduler):
            log.warning(
                f"the {settings.scheduler.name} schedule now stretches over {now} steps instead "
                f"of {before}, so the rate jumps, unlike in a run that began this long."
            )

    @contextmanager
    def _profiling(self) -> Iterator[Callable[[], None]]:
        if not self.job.settings.trainer.profile or self._world.rank != 0:
            yield lambda: None
            return
        path = self.job.folder / "trace.json"
        steps = self._parts.length.total_steps - self._parts.progress.step
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=min(2, steps // 2), active=5, repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        ) as profiler:
            yield profiler.step
        log.info(f"The trace is {path}; open it in Perfetto or chrome://tracing.")

    def _finish(self, records: Records) -> None:
        folder, progress, first = self.job.folder, self._parts.progress, self._world.rank == 0
        write_weights(self._parts.engine.export_weights(), folder / WEIGHTS if first else None)
        if first and self.job.settings.trainer.plot:
            from .reports.plots import plot_curves

            plot_curves(read_history(folder), folder / "curves.png")
        early = progress.step < self._parts.length.total_steps
        records.update(status="finished", stopped_early=early)
        if early:
            log.info(
                f"{self._parts.objective.metric} has not improved since step {progress.best_step}."
            )
        log.info(f"Finished at step {progress.step:,}: {format_metrics(progress.metrics)}")
        log.info(f"Weights, metrics and log are in {folder}")

    def _leave_interrupted(self, records: Records, reason: Reason) -> None:
        records.update(status="interrupted")
        log.info(f"Interrupted by {reason}, and saved at step {self._parts.progress.step}.")
        if self._requests.requeue(reason):
            log.info("The job is requeued, and will go on by itself.")
        else:
            log.info(f"Go on with: anyrank resume {self.job.folder}")


@contextmanager
def _naming_autocast(precision: str) -> Iterator[None]:
    """A model that has only ever run in fp32 may mix types under autocast."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if precision in AUTOCAST_TYPES and re.search("bfloat16|half", str(error), re.IGNORECASE):
            error.add_note(f"This run is in {precision}. Try trainer.precision=fp32.")
        raise

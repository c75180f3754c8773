"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

from contextlib import ExitStack, closing
from dataclasses import asdict, replace

from ...general_util.distributed.lifeline import INTERRUPTED
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..builders.loggers import build_logger
from ..builders.parts import TrainingParts, build_parts
from ..builders.torch_settings import torch_switches
from ..callbacks.display import Display, format_metrics
from ..callbacks.plots import Plots
from ..callbacks.profiler import Profiler
from ..config.identity import differences, identity
from ..config.job import Job
from ..optim.schedules import depends_on_length
from ..storage.record import Record
from ..storage.run_folder import WEIGHTS
from ..storage.weights import write_weights
from ..training import resuming
from ..training.consensus import Consensus
from ..training.hooks import Hooks, LiveRun
from ..training.loop import run_loop
from ..training.metrics_log import MetricsLog
from ..training.run_files import RunFiles
from ..training.saving import Checkpoints
from ..training.stopping import StopRequests

log = get_child_logger("train")


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        self.job, self._requests, self.files = job, requests, RunFiles(job, cleanup)

    def run(self, world: World) -> int:
        self._world = world
        self._agree_on_job()
        earlier, is_complete = None, False
        if world.rank == 0:
            self.files.claim()
            earlier = self.files.earlier
            is_complete = earlier is not None and resuming.is_complete(earlier, self.job)
        earlier, is_complete = world.broadcast((earlier, is_complete))
        if earlier and is_complete:
            log.info(resuming.describe_complete(earlier))
            return 0
        if earlier:
            self.job = replace(self.job, config=resuming.continued_config(self.job.config, earlier))
        self.files.job, stored = self.job, earlier.stored if earlier else None
        with torch_switches(self.job.settings.trainer, world):
            parts = build_parts(self.job, world, stored)
            with ExitStack() as stack:
                self._begin(parts, stack)
                _log_start(self.job, world, parts, stored)
                return self._train(parts, stack)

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

    def _begin(self, parts: TrainingParts, stack: ExitStack) -> None:
        job, files = self.job, self.files
        self._requests.is_training = True
        self._world.barrier()  # From here on, every rank saves before it stops.
        if self._world.rank == 0:
            files.logger = build_logger(job, parts.progress.step)
            stack.callback(getattr(files.logger, "close", lambda: None))
        files.begin(
            self._world,
            parts.progress,
            parts.length,
            parameters=parts.parameters,
            optimized_metric=parts.objective.metric,
            optimized_mode=parts.objective.mode,
            choices=asdict(parts.choices),
            data=asdict(parts.info),
        )

    def _train(self, parts: TrainingParts, stack: ExitStack) -> int:
        world, trainer, files = self._world, self.job.settings.trainer, self.files
        engine, progress, length = parts.engine, parts.progress, parts.length
        lines = MetricsLog(
            world, progress, length, parts.objective, trainer.log_every, files.write_line
        )
        checkpoints = Checkpoints(files, engine, lines, parts.parameters)
        consensus = Consensus(world, self._requests, checkpoints.is_overdue)
        run = LiveRun(world.rank, self.job.folder, progress, length)
        hooks = Hooks(run, [Display(length, lines, stack)])
        if trainer.profile and world.rank == 0:
            hooks.callbacks.append(Profiler(length.total_steps, stack))
        if trainer.plot and world.rank == 0:
            hooks.callbacks.append(Plots())
        hooks.call("on_start")
        batches = parts.feed.batches(progress.step, length.total_steps)
        with closing(batches), engine.precision.explaining_errors():
            controls = length, lines, checkpoints, consensus, hooks
            finished = run_loop(engine, batches, parts.held_out, parts.schedule, *controls)
        if not finished:
            files.update_record(status="interrupted")
            log.info(f"Interrupted by {consensus.reason}, and saved at step {progress.step}.")
            if self._requests.requeue(consensus.reason):
                log.info("The job is requeued, and will go on by itself.")
            else:
                log.info(f"Go on with: anyrank resume {run.folder}")
            return INTERRUPTED
        weights = run.folder / WEIGHTS if world.rank == 0 else None
        write_weights(engine.state.export_weights(), weights)
        hooks.call("on_end")
        stack.close()
        files.update_record(status="finished", stopped_early=progress.step < length.total_steps)
        if progress.step < length.total_steps:
            log.info(f"{parts.objective.metric} has not improved since step {progress.best_step}.")
        log.info(f"Finished at step {progress.step:,}: {format_metrics(progress.metrics)}")
        log.info(f"Weights, metrics and log are in {run.folder}")
        return 0


def _log_start(job: Job, world: World, parts: TrainingParts, stored: Record | None) -> None:
    settings, choices = job.settings, parts.choices
    log.info(
        f"{job.title}: {parts.parameters:,} parameters, "
        f"{parts.length.total_steps:,} steps of {settings.trainer.batch_size} samples, "
        f"in {job.folder}"
    )
    log.info(
        f"{world.size} × {world.device.type}, engine {settings.engine_name}, "
        f"{choices.precision}, {choices.layout}, micro-batches of {choices.micro_batch_size}, "
        f"threads {choices.threads}"
    )
    if not stored:
        return
    if parts.progress.step:
        log.info(f"Resuming from step {parts.progress.step}.")
    else:
        log.warning("the last attempt ended before its first checkpoint; starting from step 0.")
    if settings.trainer.micro_batch_size is None and not settings.trainer.bitwise:
        was, size = stored.choices["micro_batch_size"], choices.micro_batch_size
        log.info(f"The default trainer.micro_batch_size is derived again: {was}, now {size}.")
        if was != size:
            log.warning(
                "dropout and BatchNorm now see other batches than in an unbroken run. "
                f"trainer.micro_batch_size={was} keeps them."
            )
    before, now = stored.total_steps, parts.length.total_steps
    if before != now and depends_on_length(settings.scheduler):
        log.warning(
            f"the {settings.scheduler.name} schedule now stretches over {now} steps instead "
            f"of {before}, so the rate jumps, unlike in a run that began this long."
        )

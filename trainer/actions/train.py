"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, cast

from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.world import World
from ...general_util.errors import RunError, UserError
from ...general_util.files import file_sha256
from ...general_util.logger import get_child_logger
from ..builders.loggers import build_logger
from ..builders.model import describe_filled_in
from ..builders.parts import TrainingParts, build_parts
from ..builders.recipe import schedule_for
from ..builders.torch_settings import torch_switches
from ..callbacks.display import Display, format_metrics
from ..callbacks.plateau import Plateau
from ..callbacks.plots import Plots
from ..callbacks.profiler import Profiler
from ..config.identity import differences, identity
from ..config.job import Job
from ..engines.base import Engine
from ..optim.schedules import depends_on_length
from ..storage.checkpoint import newest_usable
from ..storage.integrity import EMA_WEIGHTS, resume_command
from ..storage.nested import encode
from ..storage.record import Record
from ..storage.run_folder import WEIGHTS
from ..storage.weights import write_weights
from ..training import resuming
from ..training.consensus import Consensus
from ..training.hooks import Callback, Hooks, LiveRun
from ..training.loop import run_loop
from ..training.metrics_log import Diverged, MetricsLog
from ..training.objective import UnknownMetric
from ..training.progress import Progress
from ..training.run_files import RunFiles
from ..training.saving import Checkpoints
from ..training.stopping import Reason, StopRequests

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
            checkpoint = None
            if world.rank == 0 and stored:
                checkpoint = newest_usable(self.job.folder, stored.checkpoint_step)
            parts = build_parts(self.job, world, stored, checkpoint)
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
            parts.objective,
            parameters=parts.parameters,
            choices=asdict(parts.choices),
            data=asdict(parts.info),
        )

    def _train(self, parts: TrainingParts, stack: ExitStack) -> int:
        files, engine, progress, length = self.files, parts.engine, parts.progress, parts.length
        lines = MetricsLog(engine, progress, length, parts.objective, files.write_line)
        built_in = _built_in_callbacks(parts, lines, stack)
        schedule = schedule_for(self.job.settings, length, cast(Any, built_in.get("plateau")))
        hooks = Hooks(
            LiveRun(self.job, engine, progress, length, files.write_line), parts.callbacks, built_in
        )
        hooks.load_states(parts.callback_states)
        checkpoints = Checkpoints(files, engine, lines, hooks, parts.parameters, parts.frozen)
        consensus = Consensus(self._world, self._requests, checkpoints.is_overdue)
        hooks.call("on_start")
        for key, state in hooks.states():
            encode(state, key, id)  # Better refused now than at the first checkpoint.
        batches = parts.feed.batches(progress.step, length.total_steps)
        with closing(batches), _explaining_failures(self.job, parts):
            try:
                controls = length, lines, checkpoints, consensus, hooks
                finished = run_loop(engine, batches, parts.evaluator, schedule, *controls)
            except UnknownMetric:
                checkpoints.save(progress)  # The run can go on from here with the right name.
                raise
        if not finished:
            return self._leave_interrupted(progress, consensus.reason)
        checksums = self._write_final_weights(engine)
        hooks.call("on_end")
        stack.close()
        is_early = progress.step < length.total_steps
        files.update_record(
            status="finished",
            stopped_early=is_early,
            stopped_by_callback=is_early and progress.stop_requested,
            checksums=checksums,
        )
        if is_early and progress.stop_requested:
            log.info("A callback has stopped the run.")
        elif is_early:
            log.info(f"{parts.objective.metric} has not improved since step {progress.best_step}.")
        log.info(f"Finished at step {progress.step:,}: {format_metrics(progress.metrics)}")
        log.info(f"Weights, metrics and log are in {self.job.folder}")
        return 0

    def _write_final_weights(self, engine: Engine) -> dict[str, str]:
        """Returns each file's checksum, on rank 0."""
        checksums = {}
        for name in [WEIGHTS, EMA_WEIGHTS] if engine.average else [WEIGHTS]:
            path = self.job.folder / name if self._world.rank == 0 else None
            with (
                engine.average.swapped_in()
                if engine.average and name == EMA_WEIGHTS
                else nullcontext()
            ):
                write_weights(engine.state.export_weights(), path)
            if path:
                checksums[name] = file_sha256(path)
        return checksums

    def _leave_interrupted(self, progress: Progress, reason: Reason) -> int:
        self.files.update_record(status="interrupted")
        log.info(f"Interrupted by {reason}, and saved at step {progress.step}.")
        if self._requests.requeue(reason):
            log.info("The job is requeued, and will go on by itself.")
        else:
            log.info(f"Go on with: {resume_command(self.job.folder)}")
        return INTERRUPTED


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
    if parts.filled_in and not str(settings.model["_target_"]).startswith("anyrank."):
        log.info(describe_filled_in(parts.filled_in))
    if settings.param_groups or parts.frozen:
        trained = sum(group.size for group in parts.groups)
        log.info(f"Training {trained:,} of the {parts.parameters:,} parameters.")
    for group in parts.groups if settings.param_groups else ():
        log.info(str(group))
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


def _built_in_callbacks(
    parts: TrainingParts, lines: MetricsLog, stack: ExitStack
) -> dict[str, Callback]:
    settings, is_first = parts.engine.settings, parts.engine.world.rank == 0
    callbacks: dict[str, Callback] = {"display": Display(parts.length, lines, stack)}
    if settings.scheduler.name == "plateau":
        callbacks["plateau"] = Plateau(settings.scheduler, parts.objective, parts.engine.base_rate)
    if settings.trainer.profile and is_first:
        callbacks["profiler"] = Profiler(parts.length.total_steps, stack)
    if settings.trainer.plot and is_first:
        callbacks["plots"] = Plots()
    return callbacks


@contextmanager
def _explaining_failures(job: Job, parts: TrainingParts) -> Iterator[None]:
    try:
        with parts.engine.precision.explaining_errors(), warnings.catch_warnings():
            # torch's losses only warn where N×1 outputs broadcast against N targets.
            warnings.filterwarnings("error", "Using a target size")
            yield
    except Diverged as error:
        raise RunError(f"{error}\nLower optimizer.lr, or set trainer.clip_grad_norm.") from error
    except Exception as error:
        if parts.filled_in and parts.progress.step == 0 and not isinstance(error, RunError):
            error.add_note(describe_filled_in(parts.filled_in))
        raise

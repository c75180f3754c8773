"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.world import World
from ...general_util.errors import RunError
from ...general_util.logger import get_child_logger
from ..attempts import pinning, resuming, rungs
from ..attempts.progress import Length, Progress
from ..attempts.stopping import Reason, StopRequests
from ..builders.loggers import build_logger
from ..builders.parts import TrainingParts, build_parts
from ..builders.schedule import schedule_for
from ..builders.torch_settings import torch_switches
from ..callbacks.display import Display, format_metrics
from ..callbacks.plateau import Plateau
from ..callbacks.plots import Plots
from ..callbacks.profiler import Profiler
from ..config.job import Job
from ..datasets.checks import checked_data
from ..datasets.load import load_data
from ..datasets.tokenizer import keep_tokenizer, share_tokenizer
from ..datasets.trained import TrainedSamples
from ..storage.checkpoint import Checkpoint, newest_usable
from ..storage.inputs import Files
from ..storage.integrity import resume_command
from ..storage.record import Record
from ..storage.run_folder import Run
from ..training import nodes
from ..training.consensus import Consensus
from ..training.hooks import Callback, Hooks, LiveRun
from ..training.loop import run_loop
from ..training.metrics_log import MetricsLog
from ..training.objective import UnknownMetric
from ..training.pictures import PictureLog
from ..training.run_files import RunFiles
from ..training.saving import Checkpoints
from .final_weights import write_final_weights
from .recovery import recovering_by_restart
from .rung import evaluate_at_rung
from .train_messages import explaining_failures, log_start

log = get_child_logger("train")


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        self.job, self._requests, self.files = job, requests, RunFiles(job, cleanup)
        self._cleanup = cleanup

    def run(self, world: World) -> int:
        self._world = world
        self._agree_on_job()
        if self.job.options.get("quiet"):
            self._cleanup.enter_context(_only_errors())
        earlier, is_complete = world.from_rank_0(self._claim)
        share_tokenizer(self.job.settings, earlier.stored.data if earlier else None, world)
        if earlier and is_complete:
            self._compare_data(earlier)
            log.info(resuming.describe_complete(earlier))
            return 0
        if earlier:
            self.job = replace(self.job, config=resuming.continued_config(self.job.config, earlier))
        self.files.job, stored = self.job, earlier.stored if earlier else None
        with torch_switches(self.job.settings.trainer, world):
            checkpoint, pinned = world.from_rank_0(partial(self._starting_point, stored))
            parts = build_parts(self.job, world, stored, checkpoint)
            nodes.check_imported(self.job, world, self.files.modules)
            with ExitStack() as stack:
                self._begin(parts, stack, pinned)
                if "pause_at" not in self.job.options:
                    log_start(self.job, world, parts, stored)
                try:
                    return self._train(parts, stack)
                except (OSError, RunError):
                    self.files.check_in_place()  # That would be the cause.
                    raise

    def _claim(self) -> tuple[Run | None, bool]:
        """The folder's earlier run, and whether it has the job's results already."""
        self.files.claim()
        earlier = self.files.earlier
        return earlier, earlier is not None and resuming.has_results(earlier, self.job)

    def _starting_point(self, stored: Record | None) -> tuple[Checkpoint | None, Files]:
        checkpoint = newest_usable(self.job.folder, stored.checkpoint_step) if stored else None
        resumes = bool(checkpoint and checkpoint.progress["step"])
        return checkpoint, pinning.checked(self.job, stored, resumes)

    def _agree_on_job(self) -> None:
        """All follow rank 0, whose clock named the folder; only where things are may differ."""
        first, own = self._world.broadcast(self.job), self.job
        nodes.check_job(own, first, self._world)
        local = {"data": own.config["data"], "dist": own.config["dist"]}
        self.job = replace(first, config={**first.config, **local})

    def _compare_data(self, finished: Run) -> None:
        job, world = self.job, self._world
        if resuming.may_have_other_data(job):
            with torch_switches(job.settings.trainer, world):
                trained = TrainedSamples.before(job, world, has_trained=True)
                splits, info = load_data(job.settings, stored=finished.stored, trained=trained)
                checked_data(job, world, splits, info, finished.stored)

    def _begin(self, parts: TrainingParts, stack: ExitStack, pinned: Files) -> None:
        job, files = self.job, self.files
        self._requests.is_training = True
        self._world.barrier()  # From here on, every rank saves before it stops.
        if self._world.rank == 0:
            files.logger = build_logger(job, parts.progress.step)
            stack.callback(files.logger.close)
        files.begin(
            self._world,
            parts.progress,
            parts.length,
            parts.objective,
            parameters=parts.parameters,
            choices=asdict(parts.choices),
            data=asdict(parts.info),
            files=pinned,
        )
        if self._world.rank == 0:
            keep_tokenizer(job.settings, parts.info.text)
            parts.trained.keep_in(job.folder)

    def _train(self, parts: TrainingParts, stack: ExitStack) -> int:
        files, engine, progress, length = self.files, parts.engine, parts.progress, parts.length
        # A pause, to rebuild a step or at a rung, lacks the evaluation and weights of a run's end.
        length = replace(length, pause_at=rungs.pause_step(self.job, length.total_steps))
        lines = MetricsLog(
            engine, progress, length, parts.objective, files.write_line, parts.feed.counts_after
        )
        built_in = _built_in_callbacks(parts, length, lines, stack)
        schedule = schedule_for(self.job.settings, length, cast(Any, built_in.get("plateau")))
        writers = files.write_line, PictureLog(files, progress).write
        run = LiveRun(self.job, engine, progress, length, parts.datasets, *writers)
        hooks = Hooks(run, parts.callbacks, built_in)
        hooks.register(parts.callback_states)
        checkpoints = Checkpoints(files, engine, lines, length, parts.parameters, parts.frozen)
        consensus = Consensus(
            self._world, self._requests, checkpoints.is_overdue, engine.gradient_use
        )
        hooks.call("on_start")
        engine.saved.check()
        batches = parts.feed.batches(progress.step, length.total_steps)
        recovering = recovering_by_restart(self.job, parts)
        with closing(batches), explaining_failures(files, parts), recovering, checkpoints:
            try:
                controls = length, lines, checkpoints, consensus, hooks
                finished = run_loop(engine, batches, parts.evaluator, schedule, *controls)
            except UnknownMetric:
                checkpoints.save(progress)  # The run can go on from here with the right name.
                raise
            is_at_rung = rungs.RUNG in self.job.options and not parts.length.is_over(progress)
            if finished and is_at_rung:
                finished = evaluate_at_rung(parts, files, consensus)
        if not finished:
            return self._leave_interrupted(progress, consensus.reason)
        if is_at_rung or "pause_at" in self.job.options:
            files.update_record(status="interrupted")
            return 0
        return self._finish(parts, hooks, stack)

    def _finish(self, parts: TrainingParts, hooks: Hooks, stack: ExitStack) -> int:
        progress, folder = parts.progress, self.job.folder
        step = self.job.settings.trainer.final_step(progress.step, progress.best_step)
        self.files.check_in_place()
        checksums, progress.metrics = write_final_weights(parts.engine, folder, progress, step)
        hooks.call("on_end")
        stack.close()
        is_early = progress.step < parts.length.total_steps
        self.files.update_record(
            status="finished",
            stopped_early=is_early,
            stopped_by_callback=is_early and progress.stop_requested,
            final_step=step,
            checksums=checksums,
        )
        if is_early and progress.stop_requested:
            log.info("A callback has stopped the run.")
        elif is_early:
            log.info(f"{parts.objective.metric} has not improved since step {progress.best_step}.")
        scores = format_metrics(progress.metrics) or "nothing was held out to evaluate."
        best = f", with the weights of step {step:,}" if step != progress.step else ""
        log.info(f"Finished at step {progress.step:,}{best}: {scores}")
        log.info(f"Weights, metrics and log are in {folder}")
        return 0

    def _leave_interrupted(self, progress: Progress, reason: Reason) -> int:
        self.files.update_record(status="interrupted")
        log.info(f"Interrupted by {reason}, and saved at step {progress.step}.")
        if self._requests.requeue(reason):
            log.info("The job is requeued, and will go on by itself.")
        else:
            log.info(f"Go on with: {resume_command(self.job.folder)}")
        return INTERRUPTED


def _built_in_callbacks(
    parts: TrainingParts, length: Length, lines: MetricsLog, stack: ExitStack
) -> dict[str, Callback]:
    settings, is_first = parts.engine.settings, parts.engine.world.rank == 0
    callbacks: dict[str, Callback] = {"display": Display(length, lines, stack)}
    if settings.scheduler.name == "plateau":
        callbacks["plateau"] = Plateau(settings.scheduler, parts.objective, parts.engine.base_rate)
    if settings.trainer.profile and is_first:
        callbacks["profiler"] = Profiler(parts.length.total_steps, stack)
    if settings.trainer.plot and is_first:
        callbacks["plots"] = Plots()
    return callbacks


@contextmanager
def _only_errors() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

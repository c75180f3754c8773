"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import copy
import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from ...data.held_out import TrainedSamples
from ...data.load import checked_data, load_data, log_splits
from ...data.streams.batch_feed import StreamFeed, describe_stream
from ...data.text.tokenizer import keep_tokenizer
from ...general_util import RunError, UserError, log
from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.world import World
from ..config import Job, is_set
from ..config.checks import NAME_A_METRIC
from ..config.targets import keys_bound_to_process
from ..launch.mirror import Mirror
from ..loop.build_model import describe_filled_in
from ..loop.callbacks import Callback, Hooks, LiveRun
from ..loop.head_only import FixedBodyCheck
from ..loop.loop import Consensus, run_loop
from ..loop.metrics_log import Display, MetricsLog, format_metrics, result_lines
from ..loop.observers import Loggers, Plots
from ..loop.parts import TrainingParts
from ..loop.profiling import hinting_at_slow_data, profiling
from ..loop.run_files import RunFiles
from ..loop.saving import Checkpoints
from ..loop.torch_settings import torch_switches
from ..runs import Record, frozen, resuming
from ..runs.progress import asked_by
from ..runs.run_folder import resume_command
from ..runs.stopping import Reason, StopRequests
from ..runs.weights import write_final_weights
from .recovery import handling_failures

_FORECAST_SHARE = 0.03
_SECONDS_TO_REQUEUE = 10


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        self.files = RunFiles(job, cleanup)
        self._requests, self._cleanup, self._reason = requests, cleanup, Reason.NONE
        self._mirror: Mirror | None = None

    @property
    def job(self) -> Job:
        return self.files.job

    def run(self, world: World) -> int:
        """The exit status."""
        self._world = world
        self.files.agree_on_job(world)
        if self.job.quiet:
            logging.disable(logging.WARNING)
            self._cleanup.callback(logging.disable, logging.NOTSET)
        world.from_rank_0(self._claim)
        self._wait_for_mirror()
        status = self._go_on()
        self.files.close()  # If the upload fails, the run itself has not.
        try:
            if self._mirror:
                self._mirror.end(self._requests.seconds_left(_SECONDS_TO_REQUEUE))
            self._wait_for_mirror()
        finally:
            if status and self._requests.requeue(self._reason):
                log.info("The job is requeued, and will go on by itself.")
            elif status and not keys_bound_to_process(self.job.config):  # anyrank.train says how.
                log.info(f"Go on with: {resume_command(self.job.folder)}")
        return status

    def _claim(self) -> None:
        self.files.claim()
        if (remote := self.job.settings.remote) and not self.job.is_rebuilding:
            self._mirror = Mirror(remote, self.job.folder, self.job)
            self._cleanup.callback(self._mirror.close)

    def _wait_for_mirror(self) -> None:
        """On all ranks, which keep meeting: one that timed out or left would end the others."""
        is_done = not self.job.settings.remote
        while not is_done:
            is_done = self._world.broadcast(not self._mirror or self._mirror.has_answered(1))

    def _write_line(self, metrics: dict[str, float]) -> None:
        if self._mirror:
            self._mirror.has_answered(0)  # It fails once another run has taken over.
        self.files.write_line(metrics)

    def _go_on(self) -> int:
        files, world = self.files, self._world
        earlier, has_results = world.from_rank_0(files.open)
        stored = earlier.stored if earlier else None
        if earlier and has_results:
            self._check_data(earlier.stored)
            log.info(resuming.describe_complete(earlier))
            return 0
        if earlier:
            config = resuming.continued_config(self.job.config, earlier)
            files.job = replace(self.job, config=config)
        with torch_switches(self.job.settings.trainer, world), ExitStack() as self._training:
            checkpoint = world.from_rank_0(files.starting_checkpoint)
            self._parts = TrainingParts(self.job, world, stored, checkpoint)
            world.from_rank_0(partial(frozen.lengthen, self.job.folder))
            self._begin(stored or Record())
            try:
                return self._train(stored or Record())
            except (OSError, RunError):
                files.check_in_place()  # That would be the cause.
                raise

    def _check_data(self, finished: Record) -> None:
        job, world = self.job, self._world
        if resuming.may_have_other_data(job):
            with torch_switches(job.settings.trainer, world):
                trained = TrainedSamples.before(job, world, has_trained=True)
                splits, info = load_data(job.settings, stored=finished, trained=trained)
                checked_data(job, world, splits, info, finished)

    def _begin(self, stored: Record) -> None:
        """Record the attempt in the folder, and tell the user of it."""
        job, files, parts, world = self.job, self.files, self._parts, self._world
        files.compare_imported(world)
        self._requests.is_training = True
        world.barrier()  # From here on, every rank saves before it stops.
        if world.rank == 0:
            files.logger = Loggers(job, parts.progress.step)
            self._training.callback(files.logger.close)
        files.begin(world, parts)
        if world.rank == 0:
            keep_tokenizer(job.settings, parts.info.text)
            parts.trained.keep_in(job.folder)
        if not job.is_rebuilding:
            _log_start(job, world, parts, stored)

    def _train(self, stored: Record) -> int:
        job, files, parts = self.job, self.files, self._parts
        progress, length, trainer = parts.progress, parts.length, job.settings.trainer
        lines = MetricsLog(parts, self._write_line)
        writers = files.write_line, files.write_picture
        run = LiveRun(job, parts.engine, progress, length, parts.datasets, *writers)
        hooks = Hooks(run, parts.callbacks, self._built_in_callbacks(run, lines))
        hooks.register(parts.callback_states)
        checkpoints = Checkpoints(files, parts, lines)
        seconds_left = stored.seconds_left(trainer.max_minutes if length.pause_at is None else None)
        consensus = Consensus(self._world, self._requests, checkpoints.is_overdue, seconds_left)
        hooks.call("on_start")
        parts.engine.saved.check()
        batches = parts.feed.batches(progress.step, length.total_steps)
        samples = parts.feed.samples
        timed = hinting_at_slow_data(batches, samples) if hasattr(samples, "workers") else batches
        if trainer.profile and self._world.rank == 0:
            timed = self._training.enter_context(profiling(timed, parts, checkpoints, job.folder))
        with closing(batches), handling_failures(files, parts), checkpoints:
            finished = run_loop(parts, timed, lines, checkpoints, consensus, hooks)
            is_at_rung = job.rung and not replace(length, pause_at=None).is_over(progress)
            if finished and is_at_rung:
                finished = self._evaluate_at_rung(batches, consensus)
        if finished and not (is_at_rung or job.is_rebuilding):
            return self._finish(hooks)
        files.update_record(status="interrupted")
        if finished:
            return 0
        self._reason = consensus.reason
        log.info(f"Interrupted by {consensus.reason}, and saved at step {progress.step}.")
        return INTERRUPTED

    def _built_in_callbacks(self, run: LiveRun, lines: MetricsLog) -> dict[str, Callback]:
        job, parts = self.job, self._parts
        built_in: dict[str, Callback] = {"display": Display(parts, lines, self._training)}
        if parts.plateau:
            built_in["plateau"] = parts.plateau
        if job.settings.trainer.plot and self._world.rank == 0:
            built_in["plots"] = Plots()
        if parts.callbacks and hasattr(run.model, "_head_on_features"):
            built_in["body"] = FixedBodyCheck(run)
        return built_in

    def _evaluate_at_rung(self, batches: Iterator[Any], consensus: Consensus) -> bool:
        """For successive halving. False if the run was told to stop first.

        A score in mid-run says more of the present rate than of the end. So the forecast is a score
        after a few further steps, whose rates hurry through the rest of the schedule.
        The step's checkpoint is written already, and the run goes on from there in a new process.
        So nothing that is done here can reach the rest of the run.
        """
        parts, progress, total = self._parts, self._parts.progress, self._parts.length.total_steps
        if not (sets := [s for s in parts.evaluator.sets if s.name.split("/")[0] == "val"]):
            raise UserError(
                "sweep.halving needs a val split to go by, and this run has none.\n"
                "Hold one out, as with data.val_fraction=0.1."
            )
        evaluate = partial(replace(parts.evaluator, sets=sets).run, consensus.should_stop)
        metrics, count = evaluate(), int(_FORECAST_SHARE * total)
        for number in itertools.takewhile(lambda _: not consensus.should_stop(), range(count)):
            later = progress.step + int((total - progress.step) * (number + 0.5) / count)
            for update in parts.engine.updates if parts.engine.update.plan.make_schedule else ():
                update.rates.move_to(later)  # One of torch's schedulers, which never goes back.
            parts.engine.train_step(next(batches), parts.schedule(later))
        if metrics is None or (forecast := evaluate()) is None:
            return False
        (objective := copy.copy(parts.objective)).settle(metrics)
        if (metric := objective.metric) is None:
            raise UserError(f"sweep.halving needs a metric to go by.\n{NAME_A_METRIC}")
        if self.job.settings.trainer.final_step(0, progress.best_step):  # It will keep its best.
            scores: list[Any] = [forecast.get(metric, math.nan), progress.best_value]
            forecast[metric] = min(scores) if objective.mode == "min" else max(scores)
        asked = asked_by(self.job.settings)
        self.files.record_rung(metrics, forecast, metric=metric, mode=objective.mode, asked=asked)
        now, then = (format_metrics(objective.brief(each)) for each in (metrics, forecast))
        log.info(f"Paused at step {progress.step:,}: {now}\nForecast for halving: {then}")
        return True

    def _finish(self, hooks: Hooks) -> int:
        parts, progress, folder = self._parts, self._parts.progress, self.job.folder
        step = self.job.settings.trainer.final_step(progress.step, progress.best_step)
        self.files.check_in_place()
        write = partial(write_final_weights, parts.engine.model, folder, step, progress)
        checksums, progress.metrics = self._world.from_rank_0(write)
        baseline = parts.evaluator.baseline()
        hooks.call("on_end")
        self._training.close()
        is_early = progress.step < parts.length.total_steps
        self.files.update_record(
            status="finished",
            stopped_early=is_early,
            stopped_by_callback=is_early and progress.stop_requested and not progress.out_of_time,
            out_of_time=progress.out_of_time,
            final_step=step,
            checksums=checksums,
            baseline=baseline,
        )
        self._world.from_rank_0(partial(frozen.shorten, folder))
        if progress.out_of_time:
            total = parts.length.total_steps
            log.info(f"The time is up before step {total:,}. Raise trainer.max_minutes to go on.")
            if self.job.settings.scheduler.depends_on_length:
                log.info("The rate has not fallen to its end. A run of fewer steps may do better.")
        elif is_early:
            stale = f"{parts.objective.metric} has not improved since step {progress.best_step}."
            log.info("A callback has stopped the run." if progress.stop_requested else stale)
        scores = format_metrics(parts.objective.brief(progress.metrics))
        best = f", with the weights of step {step:,}" if step != progress.step else ""
        log.info(
            f"Finished at step {progress.step:,}{best}: "
            f"{scores or 'nothing was held out to evaluate.'}"
        )
        for line in result_lines(parts.objective, progress.metrics, baseline):
            log.info(line)
        log.info(f"Weights, metrics and log are in {folder}")
        return 0


def _log_start(job: Job, world: World, parts: TrainingParts, stored: Record) -> None:
    settings, choices, total = job.settings, parts.choices, parts.length.total_steps
    has_sampler = is_set(settings.data.batch_sampler)
    batches = "the batch sampler" if has_sampler else f"{choices.batch_size} samples"
    log.info(
        f"{job.title}: {parts.parameters:,} parameters, {total:,} steps of {batches}, "
        f"in {job.folder}"
    )
    log.info(
        f"{world.size} × {world.device.type}, engine {settings.engine_name}, "
        f"{choices.precision}, {choices.layout}, micro-batches of {choices.micro_batch_size}, "
        f"threads {choices.threads}"
    )
    log_splits(parts.info, isinstance(parts.feed, StreamFeed))
    if isinstance(parts.feed, StreamFeed):
        log.info(describe_stream(parts.feed.source, settings.data.num_workers))
    if parts.filled_in and not str(settings.model["_target_"]).startswith("anyrank."):
        log.info(describe_filled_in(parts.filled_in))
    if settings.param_groups or parts.frozen:
        trained = sum(group.size for group in parts.groups)
        log.info(f"Training {trained:,} of the {parts.parameters:,} parameters.")
    for group in parts.groups if settings.param_groups else ():
        log.info(str(group))
    if stored.has_started:
        log.info(f"Resuming from step {parts.progress.step}.")
    if changed := sorted({name.partition(":")[0] for name in parts.changed_scoring}):
        log.info(
            f"Earlier scores no longer compare, after a change of {', '.join(changed)}. The best "
            f"step, and any patience, count from step {parts.progress.step} on."
        )
    if stored.total_steps not in (0, total) and settings.scheduler.depends_on_length:
        log.warning(
            f"the {settings.scheduler.name} schedule now stretches over {total} steps instead "
            f"of {stored.total_steps}, so the rate jumps, unlike in a run that began this long."
        )

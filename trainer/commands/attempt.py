"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import copy
import itertools
import logging
import math
from collections.abc import Iterator
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ...data.batch import Batch
from ...data.held_out import TrainedSamples
from ...data.load import checked_data, load_data, log_splits
from ...data.splits import names_of
from ...data.streams.batch_feed import StreamFeed, describe_stream
from ...data.text.tokenizer import keep_tokenizer
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.world import World
from ...general_util.errors import RunError, UserError, print_error
from ...general_util.files import file_sha256
from ...general_util.logger import get_child_logger
from ..config.checks import NAME_A_METRIC
from ..config.job import Job
from ..config.schema import is_set
from ..config.targets import keys_bound_to_process
from ..engines.base import Engine
from ..launch.mirror import Mirror
from ..loop.build_model import describe_filled_in
from ..loop.callbacks import Callback, Hooks, LiveRun
from ..loop.evaluation import UnknownMetric
from ..loop.head_only import FixedBodyCheck
from ..loop.loop import Consensus, run_loop
from ..loop.metrics_log import MetricsLog, result_lines
from ..loop.observers import Display, Loggers, Plots, format_metrics
from ..loop.parts import TrainingParts
from ..loop.profiling import profiling, until_data_is_slow
from ..loop.run_files import PictureLog, RunFiles
from ..loop.saving import Checkpoints
from ..loop.torch_settings import torch_switches
from ..runs import frozen, resuming
from ..runs.checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint
from ..runs.progress import Length, asked_by, step_of_rung
from ..runs.run_folder import EMA_WEIGHTS, STATE, WEIGHTS, Record, resume_command
from ..runs.stopping import Reason, StopRequests
from ..runs.stored_run import StoredRun
from ..runs.weights import Weights, flattened, write_weights
from .recovery import handling_failures

log = get_child_logger("train")
_FORECAST_SHARE = 0.03
_REQUEUE_S = 10


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        self.files = RunFiles(job, cleanup)
        self._requests, self._cleanup = requests, cleanup
        self._mirror: Mirror | None = None
        self._reason = Reason.NONE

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
        world.from_rank_0(self.files.claim)
        if remote := None if self.job.is_rebuilding else self.job.config.get("remote"):
            self._restore(remote)
        status = self._go_on()
        is_uploaded = not remote or self._upload()
        if status == INTERRUPTED:
            if self._requests.requeue(self._reason):
                log.info("The job is requeued, and will go on by itself.")
            elif not keys_bound_to_process(self.job.config):  # anyrank.train says how for those.
                log.info(f"Go on with: {resume_command(self.job.folder)}")
        return status if is_uploaded else FAILED

    def _restore(self, remote: str) -> None:
        """The ranks meet each second, so none times out however long it takes."""
        if self._world.rank == 0:
            self._mirror = Mirror(remote, self.job.folder, self.job)
            self._cleanup.callback(self._mirror.close)
        while not self._world.broadcast(self._mirror and self._mirror.has_answered(1)):
            pass

    def _upload(self) -> bool:
        """Whether the bucket has it all. No rank ends before, or its launcher would end rank 0."""
        deadline, outcome = time.monotonic() + self._requests.seconds_left(_REQUEUE_S), None
        if self._mirror:
            self._mirror.end()
        while (outcome := self._world.broadcast(outcome)) is None:
            try:
                if self._mirror and self._mirror.has_answered(1):
                    log.info(f"The run is in {self._mirror.url}")
                    outcome = True
                elif self._mirror and time.monotonic() > deadline:
                    self._mirror.close(waits=False)
                    raise RunError(f"SLURM's time limit ends the upload to {self._mirror.url}.")
            except RunError as error:  # The run itself has not failed.
                print_error(str(error))
                outcome = False
        return outcome

    def _write_line(self, metrics: dict[str, float]) -> None:
        if self._mirror:
            self._mirror.has_answered()  # It fails if another run has taken over.
        self.files.write_line(metrics)

    def _go_on(self) -> int:
        world = self._world
        earlier, is_complete = world.from_rank_0(self.files.open)
        stored = earlier.stored if earlier else None
        if earlier and is_complete:
            return self._keep_results(earlier)
        if earlier:
            config = resuming.continued_config(self.job.config, earlier)
            self.files.job = replace(self.job, config=config)
        with torch_switches(self.job.settings.trainer, world), ExitStack() as self._training:
            checkpoint = world.from_rank_0(self.files.starting_checkpoint)
            self._parts = TrainingParts(self.job, world, stored, checkpoint)
            self._begin(stored)
            try:
                return self._train(stored or Record())
            except (OSError, RunError):
                self.files.check_in_place()  # That would be the cause.
                raise

    def _keep_results(self, finished: StoredRun) -> int:
        """Refuses them if the data has changed."""
        job, world = self.job, self._world
        if resuming.may_have_other_data(job):
            with torch_switches(job.settings.trainer, world):
                trained = TrainedSamples.before(job, world, has_trained=True)
                splits, info = load_data(job.settings, stored=finished.stored, trained=trained)
                checked_data(job, world, splits, info, finished.stored)
        log.info(resuming.describe_complete(finished))
        return 0

    def _begin(self, stored: Record | None) -> None:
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
            _log_start(job, world, parts)
            if stored:
                _log_resuming(job, parts, stored)

    def _train(self, stored: Record) -> int:
        job, files, parts = self.job, self.files, self._parts
        engine, progress = parts.engine, parts.progress
        # A pause, to rebuild a step or at a rung, lacks the evaluation and weights of a run's end.
        pause_at = step_of_rung(parts.length.total_steps, job.rung) if job.rung else job.pause_at
        length = replace(parts.length, pause_at=pause_at)
        lines = MetricsLog(
            engine, progress, length, parts.objective, self._write_line, parts.feed.counts_after
        )
        writers = files.write_line, PictureLog(files, progress).write
        run = LiveRun(job, engine, progress, length, parts.datasets, *writers)
        built_in = self._built_in_callbacks(length, lines)
        if parts.callbacks and hasattr(engine.model, "_head_on_features"):
            built_in["body"] = FixedBodyCheck(run)
        hooks = Hooks(run, parts.callbacks, built_in)
        hooks.register(parts.callback_states)
        checkpoints = Checkpoints(files, parts, lines, length)
        seconds_left = stored.seconds_left(
            job.settings.trainer.max_minutes if pause_at is None else None
        )
        consensus = Consensus(self._world, self._requests, checkpoints.is_overdue, seconds_left)
        hooks.call("on_start")
        engine.saved.check()
        batches = parts.feed.batches(progress.step, length.total_steps)
        timed: Any = itertools.chain(until_data_is_slow(batches, parts.feed.samples), batches)
        if job.settings.trainer.profile and self._world.rank == 0:
            timed = self._training.enter_context(profiling(timed, parts, checkpoints, job.folder))
        with closing(batches), handling_failures(files, parts), checkpoints:
            try:
                controls = length, lines, checkpoints, consensus, hooks
                finished = run_loop(engine, timed, parts.evaluator, parts.schedule, *controls)
            except UnknownMetric:
                checkpoints.save(progress)  # The run can go on from here with the right name.
                raise
            is_at_rung = job.rung and not parts.length.is_over(progress)
            if finished and is_at_rung:
                finished = self._evaluate_at_rung(batches, consensus)
        if finished and not (is_at_rung or job.is_rebuilding):
            return self._finish(hooks)
        files.update_record(status="interrupted")
        if finished:
            return 0
        log.info(f"Interrupted by {consensus.reason}, and saved at step {progress.step}.")
        self._reason = consensus.reason
        return INTERRUPTED

    def _built_in_callbacks(self, length: Length, lines: MetricsLog) -> dict[str, Callback]:
        settings, parts = self.job.settings, self._parts
        callbacks: dict[str, Callback] = {"display": Display(length, lines, self._training)}
        if parts.plateau:
            callbacks["plateau"] = parts.plateau
        if settings.trainer.plot and self._world.rank == 0:
            callbacks["plots"] = Plots()
        return callbacks

    def _evaluate_at_rung(self, batches: Iterator[Batch], consensus: Consensus) -> bool:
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
        if step == progress.step:
            names = _write_live(parts.engine, folder)
        else:
            write = partial(_write_best, parts.engine.model, folder, step)
            names, progress.metrics = self._world.from_rank_0(write)
        checksums = self._world.from_rank_0(lambda: {n: file_sha256(folder / n) for n in names})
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
        self._world.from_rank_0(lambda: frozen.shorten(folder))
        if progress.out_of_time:
            total = parts.length.total_steps
            log.info(f"The time is up before step {total:,}. Raise trainer.max_minutes to go on.")
            if self.job.settings.scheduler.depends_on_length:
                log.info("The rate has not fallen to its end. A run of fewer steps may do better.")
        elif is_early and progress.stop_requested:
            log.info("A callback has stopped the run.")
        elif is_early:
            log.info(f"{parts.objective.metric} has not improved since step {progress.best_step}.")
        brief = parts.objective.brief(progress.metrics)
        scores = format_metrics(brief) or "nothing was held out to evaluate."
        best = f", with the weights of step {step:,}" if step != progress.step else ""
        log.info(f"Finished at step {progress.step:,}{best}: {scores}")
        for line in result_lines(parts.objective, progress.metrics, baseline):
            log.info(line)
        log.info(f"Weights, metrics and log are in {folder}")
        return 0


def _log_start(job: Job, world: World, parts: TrainingParts) -> None:
    settings, choices = job.settings, parts.choices
    has_sampler = is_set(settings.data.batch_sampler)
    batches = "the batch sampler" if has_sampler else f"{choices.batch_size} samples"
    steps = f"{parts.length.total_steps:,} steps of {batches}"
    log.info(f"{job.title}: {parts.parameters:,} parameters, {steps}, in {job.folder}")
    log.info(
        f"{world.size} × {world.device.type}, engine {settings.engine_name}, "
        f"{choices.precision}, {choices.layout}, micro-batches of {choices.micro_batch_size}, "
        f"threads {choices.threads}"
    )
    log_splits(parts.info, isinstance(parts.feed, StreamFeed))
    if isinstance(parts.feed, StreamFeed):
        log.info(describe_stream(parts.feed.source, settings.data.num_workers))
    sets = names_of("val", parts.info.sizes or ())
    if len(sets) > 1 and not settings.optimized_metric:
        log.info(f"{sets[0]} picks the best checkpoint; optimized_metric can name another set.")
    if choices.masters:
        how = "as they were stored" if choices.masters == "as_stored" else f"in {choices.precision}"
        log.info(f"The half-precision weights are trained on fp32 masters, and compute {how}.")
    if settings.trainer.approximate:
        log.info("With trainer.approximate, the result may depend on the micro-batches and ranks.")
    if parts.filled_in and not str(settings.model["_target_"]).startswith("anyrank."):
        log.info(describe_filled_in(parts.filled_in))
    if settings.param_groups or parts.frozen:
        trained = sum(group.size for group in parts.groups)
        log.info(f"Training {trained:,} of the {parts.parameters:,} parameters.")
    for group in parts.groups if settings.param_groups else ():
        log.info(str(group))


def _log_resuming(job: Job, parts: TrainingParts, stored: Record) -> None:
    settings, trainer, progress = job.settings, job.settings.trainer, parts.progress
    if stored.status == "finished" and parts.length.is_over(progress):
        step = trainer.final_step(progress.step, progress.best_step)
        if stored.final_step in (None, step):
            log.info("The final weights are damaged or missing. Writing them again.")
        else:
            log.info(f"The weights of step {step:,} replace those of step {stored.final_step:,}.")
    elif progress.step:
        log.info(f"Resuming from step {progress.step}.")
    elif not stored.parent and stored.status != "interrupted":
        log.warning("the last attempt ended before its first checkpoint; starting from step 0.")
    is_derived = not (trainer.micro_batch_size or trainer.bitwise or job.max_micro_batch_size)
    was, size = stored.choices.get("micro_batch_size"), parts.choices.micro_batch_size
    if is_derived and was not in (None, size):
        log.info(
            f"The default trainer.micro_batch_size is derived again: {was}, now {size}. "
            "Dropout's draws follow it."
        )
    before, now = stored.total_steps, parts.length.total_steps
    if before and before != now and settings.scheduler.depends_on_length:
        log.warning(
            f"the {settings.scheduler.name} schedule now stretches over {now} steps instead "
            f"of {before}, so the rate jumps, unlike in a run that began this long."
        )


def _write_live(engine: Engine, folder: Path) -> list[str]:
    """Collective. Writes the final weights as they are now, and returns the files' names."""
    state, names = engine.state, [WEIGHTS]

    def path_of(name: str) -> Path | None:
        return folder / name if engine.world.rank == 0 else None

    with state.optimizer_in_eval_mode():
        others = list(flattened([*state.export_task(), *engine.saved.entries()]))
        write_weights(state.export_weights(), path_of(WEIGHTS))
        if others:
            write_weights(others, path_of(STATE))
            names.append(STATE)
    if engine.average:
        with engine.average.swapped_in():
            write_weights(state.export_weights(), path_of(EMA_WEIGHTS))
        names.append(EMA_WEIGHTS)
    return names


def _write_best(model: nn.Module, folder: Path, step: int) -> tuple[list[str], dict[str, float]]:
    """The same from the checkpoint of `step`, on one rank. Also returns that step's evaluation."""
    try:
        checkpoint = open_checkpoint(checkpoint_path(folder, step))
    except DamagedCheckpoint as error:
        raise RunError(
            f"the run cannot end with its best weights, since {error}\n"
            f"End it with the last ones: {resume_command(folder)} trainer.final_weights=last"
        ) from error
    files = {WEIGHTS: dict(checkpoint.entries(weights=True)), STATE: Weights(checkpoint).state()}
    if averages := dict(checkpoint.entries(weights=False, only=("ema/",))):
        # A tied weight has one average, under its first name.
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        files[EMA_WEIGHTS] = files[WEIGHTS] | {
            f"model/{name}": averages[key]
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and (key := f"ema/{first_names[value]}") in averages
        }
    written = [name for name in files if files[name] or name == WEIGHTS]
    for name in written:
        write_weights(files[name].items(), folder / name)
    return written, checkpoint.progress["metrics"]

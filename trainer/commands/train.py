"""One attempt at a training run, on one rank: open the folder, build the parts, loop, wrap up."""

import copy
import logging
import shlex
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from ...data.checks import checked_data, log_splits
from ...data.held_out import TrainedSamples
from ...data.load import load_data
from ...data.splits import names_of
from ...data.streams.feed import StreamFeed
from ...data.streams.source import describe_stream
from ...data.text.tokenizer import keep_tokenizer, share_tokenizer
from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.world import World
from ...general_util.errors import RunError, UserError
from ...general_util.files import file_sha256
from ...general_util.logger import get_child_logger
from ..config.data_nodes import is_set
from ..config.job import Job, path_override
from ..config.phases import NAME_A_METRIC
from ..engines.base import Engine
from ..loop import run_files
from ..loop.build_model import describe_filled_in
from ..loop.build_schedule import Plateau, schedule_for
from ..loop.built_in_callbacks import Display, Plots, Profiler, format_metrics
from ..loop.callbacks import Callback, Hooks, LiveRun
from ..loop.loop import Consensus, run_loop
from ..loop.metrics_log import Diverged, MetricsLog
from ..loop.objective import UnknownMetric
from ..loop.parts import TrainingParts, build_logger, build_parts
from ..loop.pictures import PictureLog
from ..loop.run_files import RunFiles
from ..loop.saving import Checkpoints
from ..loop.torch_settings import torch_switches
from ..optim.schedules import depends_on_length
from ..runs import pinning, resuming
from ..runs import progress as rungs
from ..runs.checkpoint import (
    STATE_KEYS,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    newest_usable,
    open_checkpoint,
)
from ..runs.metrics import MetricKey
from ..runs.pinning import Files
from ..runs.progress import Length, Progress, asked_by
from ..runs.record import Record
from ..runs.run_folder import EMA_WEIGHTS, STATE, WEIGHTS, read_history, resume_command
from ..runs.stopping import Reason, StopRequests
from ..runs.stored_run import StoredRun
from ..runs.stored_weights import flattened
from ..runs.weights import write_weights
from .recovery import recovering_by_restart

# Evaluating a run that successive halving has paused.


log = get_child_logger("train")


def evaluate_at_rung(parts: TrainingParts, files: RunFiles, consensus: Consensus) -> bool:
    """False if the run was told to stop first.

    The step's checkpoint is written already, and the run goes on from there in a new process.
    So nothing that this evaluation does can reach the rest of the run.
    """
    progress = parts.progress
    metrics: dict[str, float] | None = progress.metrics
    if progress.evaluated_step != progress.step:
        sets = [held_out for held_out in parts.evaluator.sets if _is_validation(held_out.name)]
        metrics = replace(parts.evaluator, sets=sets).run(consensus.should_stop)
    if metrics is None:
        return False
    if not (metrics := {key: value for key, value in metrics.items() if _is_validation(key)}):
        raise UserError(
            "sweep.halving needs a val split to go by, and this run has none.\n"
            "Hold one out, as with data.val_fraction=0.1."
        )
    objective = copy.copy(parts.objective)
    objective.settle(metrics)
    if objective.metric is None:
        raise UserError(f"sweep.halving needs a metric to go by.\n{NAME_A_METRIC}")
    asked = asked_by(files.job.settings)
    files.record_rung(metrics, metric=objective.metric, mode=objective.mode, asked=asked)
    log.info(f"Paused at step {progress.step:,}: {format_metrics(metrics)}")
    return True


def _is_validation(key: str) -> bool:
    return MetricKey.parse(key).split == "val"


# The files of weights that a finished run leaves: its last step's, or its best step's.


def write_final_weights(
    engine: Engine, folder: Path, progress: Progress, step: int
) -> tuple[dict[str, str], dict[str, float]]:
    """Collective. Returns each file's checksum, and the evaluation of `step`."""
    names = _write_live(engine, folder) if step == progress.step else []

    def finish() -> tuple[dict[str, str], dict[str, float]]:
        written, metrics = names, progress.metrics
        if step != progress.step:
            best = _open_best(folder, step)
            written, metrics = _write_stored(best, engine.model, folder), best.progress["metrics"]
        return {name: file_sha256(folder / name) for name in written}, metrics

    return engine.world.from_rank_0(finish)


def _write_live(engine: Engine, folder: Path) -> list[str]:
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


def _open_best(folder: Path, step: int) -> Checkpoint:
    try:
        return open_checkpoint(checkpoint_path(folder, step))
    except DamagedCheckpoint as error:
        raise RunError(
            f"the run cannot end with its best weights, since {error}\n"
            f"End it with the last ones: {resume_command(folder)} trainer.final_weights=last"
        ) from error


def _write_stored(checkpoint: Checkpoint, model: nn.Module, folder: Path) -> list[str]:
    files = {
        WEIGHTS: dict(checkpoint.entries(weights=True)),
        STATE: dict(flattened(checkpoint.entries(weights=False, only=STATE_KEYS))),
    }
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
    return written


# What a training run tells its user at the start, and when it fails.


def log_start(job: Job, world: World, parts: TrainingParts, stored: Record | None) -> None:
    settings, choices = job.settings, parts.choices
    batches = f"{settings.trainer.batch_size} samples"
    batches = "the batch sampler" if is_set(settings.data.batch_sampler) else batches
    log.info(
        f"{job.title}: {parts.parameters:,} parameters, "
        f"{parts.length.total_steps:,} steps of {batches}, "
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
    sets = names_of("val", parts.info.sizes or ())
    if len(sets) > 1 and not settings.optimized_metric:
        log.info(f"{sets[0]} picks the best checkpoint; optimized_metric can name another set.")
    if choices.masters:
        computing = (
            "as they were stored" if choices.masters == "as_stored" else f"in {choices.precision}"
        )
        log.info(
            f"The half-precision weights are trained on fp32 masters, and compute {computing}."
        )
    if settings.trainer.approximate:
        log.info("With trainer.approximate, the result may depend on the micro-batches and ranks.")
    if parts.filled_in and not str(settings.model["_target_"]).startswith("anyrank."):
        log.info(describe_filled_in(parts.filled_in))
    if settings.param_groups or parts.frozen:
        trained = sum(group.size for group in parts.groups)
        log.info(f"Training {trained:,} of the {parts.parameters:,} parameters.")
    for group in parts.groups if settings.param_groups else ():
        log.info(str(group))
    if not stored:
        return
    if stored.status == "finished" and parts.length.is_over(parts.progress):
        log.info("The final weights are damaged, missing or another step's. Writing them again.")
    elif parts.progress.step:
        log.info(f"Resuming from step {parts.progress.step}.")
    elif not stored.parent and stored.status != "interrupted":
        log.warning("the last attempt ended before its first checkpoint; starting from step 0.")
    if (
        stored.choices
        and settings.trainer.micro_batch_size is None
        and not settings.trainer.bitwise
    ):
        was, size = stored.choices["micro_batch_size"], choices.micro_batch_size
        if was != size and not job.max_micro_batch_size:
            log.info(
                f"The default trainer.micro_batch_size is derived again: {was}, now {size}. "
                "Dropout's draws follow it."
            )
    before, now = stored.total_steps, parts.length.total_steps
    if before and before != now and depends_on_length(settings.scheduler):
        log.warning(
            f"the {settings.scheduler.name} schedule now stretches over {now} steps instead "
            f"of {before}, so the rate jumps, unlike in a run that began this long."
        )


@contextmanager
def explaining_failures(files: RunFiles, parts: TrainingParts) -> Iterator[None]:
    try:
        with parts.engine.precision.explaining_errors(), warnings.catch_warnings():
            # torch's losses only warn where N×1 outputs broadcast against N targets.
            warnings.filterwarnings("error", "Using a target size")
            yield
    except Diverged as error:
        parts.progress.step = error.step  # The loss is read some steps late.
        files.update_record()
        raise RunError(f"{error}\n{_after_divergence(files.job, error.step)}") from error
    except Exception as error:
        if parts.filled_in and parts.progress.step == 0 and not isinstance(error, RunError):
            error.add_note(describe_filled_in(parts.filled_in))
        raise


def _after_divergence(job: Job, step: int) -> str:
    def command(name: str, at: int, *overrides: str) -> str:
        line = shlex.join(["anyrank", name, str(job.folder), "--step", str(at), *overrides])
        return f"{line} {path_override('run_dir', f'{job.folder}-fork')}" if overrides else line

    lines = ["See the step's samples and gradients with:", f"  {command('replay', step)}"]
    if rate := job.settings.optimizer.get("lr"):
        calm = _step_before_the_rise(read_history(job.folder), step)
        lines.append("If the rate was too high, go on from before the loss rose:")
        lines.append(f"  {command('fork', calm, f'optimizer.lr={rate / 10:g}')}")
    skipped = ",".join(map(str, [*(job.settings.trainer.skip_steps or ()), step]))
    lines.append("If that batch was bad, pass over it:")
    lines.append(f"  {command('fork', step - 1, f'trainer.skip_steps=[{skipped}]')}")
    return "\n".join(lines)


def _step_before_the_rise(history: list[dict[str, Any]], failed_step: int) -> int:
    """The start of the last logged stretch whose loss was still near the lowest."""
    losses = {n["step"]: n["train/loss"] for n in history if n.get("train/loss") is not None}
    losses = {step: loss for step, loss in losses.items() if step < failed_step}
    lowest = min(losses.values(), default=0)
    calm = [
        start
        for start, loss in zip([0, *losses], losses.values(), strict=False)
        if loss <= lowest + abs(lowest) / 2
    ]
    return max(calm, default=0)


class Attempt:
    def __init__(self, job: Job, requests: StopRequests, cleanup: ExitStack) -> None:
        self.job, self._requests, self.files = job, requests, RunFiles(job, cleanup)
        self._cleanup = cleanup

    def run(self, world: World) -> int:
        self._world = world
        self._agree_on_job()
        if self.job.quiet:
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
            run_files.check_imported(self.job, world, self.files.modules)
            with ExitStack() as stack:
                self._begin(parts, stack, pinned)
                if not self.job.is_rebuilding:
                    log_start(self.job, world, parts, stored)
                try:
                    return self._train(parts, stack)
                except (OSError, RunError):
                    self.files.check_in_place()  # That would be the cause.
                    raise

    def _claim(self) -> tuple[StoredRun | None, bool]:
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
        run_files.check_job(own, first, self._world)
        local = {"data": own.config["data"], "dist": own.config["dist"]}
        self.job = replace(first, config={**first.config, **local})

    def _compare_data(self, finished: StoredRun) -> None:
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
            is_at_rung = self.job.rung and not parts.length.is_over(progress)
            if finished and is_at_rung:
                finished = evaluate_at_rung(parts, files, consensus)
        if not finished:
            return self._leave_interrupted(progress, consensus.reason)
        if is_at_rung or self.job.is_rebuilding:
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

"""What a training run tells its user at the start, and when it fails."""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...data.splits import names_of
from ...data.streams.feed import StreamFeed
from ...general_util.distributed.world import World
from ...general_util.errors import RunError
from ...general_util.logger import get_child_logger
from ..builders.parts import TrainingParts
from ..config.data_nodes import is_set
from ..config.job import Job, path_override
from ..datasets.checks import log_splits
from ..datasets.streams import describe_stream
from ..optim.schedules import depends_on_length
from ..storage.record import Record
from ..storage.run_folder import read_history
from ..training.metrics_log import Diverged
from ..training.run_files import RunFiles
from ..weights.model import describe_filled_in

log = get_child_logger("train")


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
        if was != size and "max_micro_batch_size" not in job.options:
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

"""Failures in training: starting again where that helps, and otherwise saying what to try."""

import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ...general_util import RunError
from ...general_util.errors import OutOfMemory, Restart
from ..config import Job, path_override
from ..engines.task_step import AUTOCAST_TYPES
from ..loop.build_model import describe_filled_in
from ..loop.metrics_log import Diverged
from ..loop.parts import TrainingParts
from ..loop.run_files import RunFiles
from ..runs.run_folder import logged_losses

_FOR_ONE_SAMPLE = (
    "Try trainer.activation_checkpointing=true, engine=fsdp on several GPUs, or shorter samples."
)


@contextmanager
def handling_failures(files: RunFiles, parts: TrainingParts) -> Iterator[None]:
    """Surrounds the loop."""
    try:
        with warnings.catch_warnings():
            # torch's losses only warn where N×1 outputs broadcast against N targets.
            warnings.filterwarnings("error", "Using a target size")
            yield
    except OutOfMemory as error:
        raise _after_training_pass(error, files.job, parts) from error
    except Diverged as error:
        parts.progress.step = error.step  # The loss is read some steps late.
        files.update_record()
        raise RunError(f"{error}\n{_after_divergence(files.job, error.step)}") from error
    except Exception as error:
        is_first_step, precision = parts.progress.step == 0, parts.choices.precision
        if precision in AUTOCAST_TYPES and _may_come_from_half_precision(error):
            if is_first_step and files.job.settings.trainer.precision == "auto":
                cause = f"the first step fails in {precision} ({str(error).splitlines()[0]})"
                notice = f"trainer.precision=auto starts again in fp32, since {cause}."
                message = f"{cause}.\nSet trainer.precision=fp32."
                raise Restart(message, notice, {"precision": "fp32"}) from error
            error.add_note(f"This run is in {precision}. Try trainer.precision=fp32.")
        if parts.filled_in and is_first_step and not isinstance(error, RunError):
            error.add_note(describe_filled_in(parts.filled_in))
        raise


def _may_come_from_half_precision(error: Exception) -> bool:
    """A model that has only ever run in fp32 may mix types, or call what autocast refuses."""
    names_it = re.search("float16|half|autocast", str(error), re.IGNORECASE)
    return bool(names_it) and isinstance(error, RuntimeError | TypeError)


def _after_training_pass(error: OutOfMemory, job: Job, parts: TrainingParts) -> RunError:
    """The run halves its micro-batches by itself only where that changes no result."""
    trainer, half = job.settings.trainer, error.half
    advice = f"Set trainer.micro_batch_size={half}."
    obstacles = [
        (error.samples == 1, _FOR_ONE_SAMPLE),
        (job.cut, "A step is rebuilt as it was trained, so that needs a larger GPU."),
        (parts.has_norms, f"{advice} BatchNorm then sees that many, which changes the result."),
        (trainer.bitwise, f"{advice} Under trainer.bitwise, that changes the result."),
        (trainer.approximate, f"{advice} Under trainer.approximate, that changes the result."),
        (trainer.micro_batch_size, advice),
    ]
    for applies, what_to_do in obstacles:
        if applies:
            return error.with_advice(what_to_do)
    notice = f"{error} It goes on from its last checkpoint, with the batch in parts of {half}."
    return Restart(f"{error}\n{advice}", notice, {"max_micro_batch_size": half})


def _after_divergence(job: Job, step: int) -> str:
    def command(name: str, at: int, *overrides: str) -> str:
        line = shlex.join(["anyrank", name, str(job.folder), "--step", str(at), *overrides])
        return f"{line} {path_override('run_dir', f'{job.folder}-fork')}" if overrides else line

    lines = ["See the step's samples and gradients with:", f"  {command('replay', step)}"]
    if rate := job.settings.optimizer.get("lr"):
        calm = _step_before_the_rise(job, step)
        lines.append("If the rate was too high, go on from before the loss rose:")
        lines.append(f"  {command('fork', calm, f'optimizer.lr={rate / 10:g}')}")
    skipped = ",".join(map(str, [*(job.settings.trainer.skip_steps or ()), step]))
    lines.append("If that batch was bad, pass over it:")
    lines.append(f"  {command('fork', step - 1, f'trainer.skip_steps=[{skipped}]')}")
    return "\n".join(lines)


def _step_before_the_rise(job: Job, failed_step: int) -> int:
    """The start of the last logged stretch whose loss was still near the lowest."""
    losses = {step: loss for step, loss in logged_losses(job.folder).items() if step < failed_step}
    lowest = min(losses.values(), default=0)
    stretches = zip([0, *losses], losses.values(), strict=False)
    return max((start for start, loss in stretches if loss <= lowest + abs(lowest) / 2), default=0)

"""The failures that a job gets past by starting again: lack of memory, and autocast's refusals."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...general_util.errors import OutOfMemory, Restart, RunError
from ..config.job import Job
from ..loop.parts import TrainingParts

_FOR_ONE_SAMPLE = (
    "Try trainer.activation_checkpointing=true, engine=fsdp on several GPUs, or shorter samples."
)


@contextmanager
def recovering_by_restart(job: Job, parts: TrainingParts) -> Iterator[None]:
    try:
        with halving_evaluation():
            yield
    except OutOfMemory as error:
        raise _after_training_pass(error, job, parts) from error
    except (RuntimeError, TypeError) as error:
        is_chosen = job.settings.trainer.precision == "auto" and parts.progress.step == 0
        if not (is_chosen and parts.engine.precision.may_have_caused(error)):
            raise
        cause = f"the first step fails in {parts.choices.precision} ({str(error).splitlines()[0]})"
        raise Restart(
            f"{cause}.\nSet trainer.precision=fp32.",
            f"trainer.precision=auto starts again in fp32, since {cause}.",
            {"precision": "fp32"},
        ) from error


@contextmanager
def halving_evaluation() -> Iterator[None]:
    try:
        yield
    except OutOfMemory as error:
        if error.during != "evaluation":
            raise
        if error.samples == 1:
            raise _final(error, "Try trainer.eval_precision=bf16, or shorter samples.") from error
        half = math.ceil(error.samples / 2)
        raise Restart(
            f"{error}\nSet trainer.eval_batch_size={half}.",
            f"{error} It starts again with {half}.",
            {"max_eval_batch_size": half},
        ) from error


def _after_training_pass(error: OutOfMemory, job: Job, parts: TrainingParts) -> RunError:
    if error.samples == 1:
        return _final(error, _FOR_ONE_SAMPLE)
    trainer, half = job.settings.trainer, math.ceil(error.samples / 2)
    advice = f"Set trainer.micro_batch_size={half}."
    if job.cut:
        return _final(error, "A step is rebuilt as it was trained, so that needs a larger GPU.")
    if parts.has_norms:
        return _final(error, f"{advice} BatchNorm then sees that many, which changes the result.")
    if trainer.bitwise or trainer.approximate:
        key = "bitwise" if trainer.bitwise else "approximate"
        return _final(error, f"{advice} Under trainer.{key}, that changes the result.")
    if trainer.micro_batch_size:
        return _final(error, advice)
    return Restart(
        f"{error}\n{advice}",
        f"{error} It goes on from its last checkpoint with micro-batches of {half}, and the same "
        "batch.",
        {"max_micro_batch_size": half},
    )


def _final(error: OutOfMemory, advice: str) -> RunError:
    return RunError(f"{error}\n{advice}\n{error.cause}")

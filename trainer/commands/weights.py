"""The weights that `evaluate`, `predict`, `export` and `load_model` are asked to use."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...general_util.errors import UserError
from ..config.compose import absolute
from ..config.job import Job
from ..runs import opening
from ..runs.checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint, saved_steps
from ..runs.stored_run import StoredRun, open_run
from .rebuild import check_step, rebuild

_NAMES = ("final", "best", "last", "ema")


@dataclass(frozen=True)
class ChosenWeights:
    """RUN, --weights or --step, --code and --trust."""

    folder: Path
    weights: str | os.PathLike[str] | None
    step: int | None
    code: str
    trust: bool

    @contextmanager
    def opened(
        self, groups: Collection[str], overridden: Collection[str] = (), is_submitted: bool = False
    ) -> Iterator[tuple[StoredRun, Job]]:
        """Within the block, `groups` of the config may be built, and `job.weights` exist."""
        with ExitStack() as stack:
            if self.step is None:
                weights = _name_or_path(self.weights or "final")
            else:
                weights = self._at_step(self.step, is_submitted, stack)
            with opening.to_use(
                self.folder, groups, weights, self.code, self.trust, overridden, self.step
            ) as (run, job):
                yield run, replace(job, weights=weights)

    def _at_step(self, step: int, is_submitted: bool, stack: ExitStack) -> str:
        run = open_run(absolute(self.folder))
        if run.status == "finished" and step == run.stored.final_step:
            return "final"
        with suppress(DamagedCheckpoint):  # Rebuilding says so, and takes an earlier one.
            if step in saved_steps(run.path):
                return str(open_checkpoint(checkpoint_path(run.path, step)).path)
        check_step(run, step, lowest=1)
        if is_submitted:
            raise UserError(
                f"{run.path} has no checkpoint of step {step}, and one that is rebuilt on this "
                "machine would not reach a SLURM job.\nLeave dist=slurm out."
            )
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="anyrank-step-")))
        with opening.to_train(self.folder, "current", self.trust, step) as run:
            rebuild(run, step, scratch, "current", self.trust)
        return str(checkpoint_path(scratch, step))


def _name_or_path(weights: str | os.PathLike[str]) -> str:
    """A path is made absolute, since a rank may run in another directory."""
    if weights in _NAMES:
        return str(weights)
    if not os.path.exists(absolute(weights)):
        raise UserError(
            f"there are no weights {weights}.\n"
            f"Give {', '.join(_NAMES)} or the path of a checkpoint's folder."
        )
    return str(absolute(weights))

"""The weights of any step, for `--step` of export, evaluate and predict."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...general_util.errors import UserError
from ..config.compose import absolute
from ..storage.checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint, saved_steps
from ..storage.run_folder import open_run
from . import opening
from .fork import rebuilds_with_changed_code
from .rebuild import RebuildFailed, advance, check_rebuilt, check_step, copy_up_to


@contextmanager
def weights_at(folder: Path, step: int, is_trusted: bool, is_submitted: bool) -> Iterator[str]:
    """A value for --weights. A checkpoint that had to be rebuilt lasts as long as the block."""
    run = open_run(absolute(folder))
    if run.status == "finished" and step == run.stored.final_step:
        yield "final"
        return
    stored = None
    with suppress(DamagedCheckpoint):  # Copying the run says so, and takes an earlier one.
        if step in saved_steps(run.path):
            stored = open_checkpoint(checkpoint_path(run.path, step)).path
    if stored:
        yield str(stored)
        return
    check_step(run, step, lowest=1)
    if is_submitted:
        raise UserError(
            f"{run.path} has no checkpoint of step {step}, and one that is rebuilt on this machine "
            "would not reach a SLURM job.\nLeave dist=slurm out."
        )
    with tempfile.TemporaryDirectory(prefix="anyrank-step-") as name:
        scratch = Path(name)
        with opening.to_train(folder, "current", is_trusted, step) as run:
            # The weights are those that the run's own code gave, whichever code takes them.
            code = "run" if rebuilds_with_changed_code(run, step) else "current"
            if code == "run" and not is_trusted:
                opening.check_snapshots(run, step)
            copy_up_to(run, step, scratch)
            try:
                advance(run, scratch, step, code)
            except RebuildFailed as failure:
                raise SystemExit(failure.status) from None
        check_rebuilt(run, scratch, step)
        yield str(checkpoint_path(scratch, step))

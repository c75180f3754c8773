"""`anyrank fork`: a new run with another's state and history up to a step."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...general_util.errors import RunError, UserError
from ...general_util.files import remove_abandoned
from ...general_util.logger import get_child_logger
from ..config.checks import check_config
from ..config.compose import absolute
from ..config.identity import identity, is_within
from ..config.job import Job, path_override
from ..config.phases import stored_part
from ..config.schema import Node
from ..runs import opening, resuming, trust
from ..runs.checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint, saved_steps
from ..runs.metrics import copy_pictures
from ..runs.record_writer import RecordWriter
from ..runs.run_folder import holds_run, make_folder
from ..runs.stored_run import StoredRun, open_run
from .rebuild import RebuildFailed, advance, check_rebuilt, check_step, copy_up_to, with_chosen_code
from .start import start

log = get_child_logger("fork")


def rebuilds_with_changed_code(run: StoredRun, step: int) -> bool:
    """Whether steps have to be trained again whose code has changed since."""
    reached = max((saved for saved in saved_steps(run.path) if saved <= step), default=0)
    ends = {each["start_step"] for each in run.stored.attempts} | {step}
    job = Job("train", run.config)
    return any(resuming.changed_modules(run, job, end) for end in ends if reached < end <= step)


def fork(run: StoredRun, step: int, config: Node, code_choice: str, rebuilding_code: str) -> int:
    """`config` is the new run's. The same command goes on with a fork that exists already."""
    folder, parent = Path(config["run_dir"]), {"path": str(run.path), "step": step}
    check_step(run, step, lowest=0)
    check_config(config)
    _check_changes(run, config)
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"run_dir={folder} lies in the run that is forked.\nChoose another folder.")
    if not (holds_run(folder) and open_run(folder).stored.parent == parent):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists already.\nGive the fork a new run_dir.")
        try:
            _create(run, step, config, rebuilding_code)
        except RebuildFailed as failure:
            return failure.status
        except OSError as error:
            raise RunError(f"cannot copy {run.path} to {folder}: {error}") from error
        log.info(f"Forked {run.path} at step {step} into {folder}")
    return start(with_chosen_code(Job("train", config), run, folder, step, code_choice))


def _create(run: StoredRun, step: int, config: Node, code_choice: str) -> None:
    """In a scratch folder first, so that the fork appears whole or not at all."""
    folder = Path(config["run_dir"])
    make_folder(folder.parent)
    remove_abandoned(folder.parent, folder.name)
    scratch = folder.with_name(f".partial-{os.getpid()}-{folder.name}")
    scratch.mkdir()
    try:
        copy_up_to(run, step, scratch)
        copy_pictures(run.path, scratch, step)
        is_submitted = config["dist"]["name"] == "slurm"
        dist = {**config["dist"], "wait": True, "dry_run": False} if is_submitted else None
        advance(run, scratch, step, code_choice, dist)
        check_rebuilt(run, scratch, step)
        rebuilt = open_run(scratch).stored
        data = rebuilt.data
        if data and any(is_within(key, "data") for key in _changed_keys(run, config)):
            data = data | {"fingerprint": "", "sizes": None, "repeats": True}
        writer = RecordWriter(scratch, rebuilt)
        writer.write_config(config)
        trust.remember(scratch, [])
        parent = {"path": str(run.path), "step": step}
        writer.update(
            status="interrupted", parent=parent, data=data, attempts=run.attempts_before(step)
        )
        for log_file in scratch.glob("train*.log"):
            log_file.unlink()
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _changed_keys(run: StoredRun, config: Node) -> list[str]:
    before, after = identity(run.config), identity(config)
    return sorted(key for key in before | after if before.get(key) != after.get(key))


def _check_changes(run: StoredRun, config: Node) -> None:
    is_torchs = str(run.config["optimizer"]["_target_"]).startswith("torch.optim.")
    for key in _changed_keys(run, config):
        # Other optimizers' settings come back from the checkpoint, with their counters.
        is_stored = is_within(key, "optimizer") and not is_torchs and key != "optimizer.lr"
        if key == "param_groups":
            groups = [own.get("param_groups") or [] for own in (run.config, config)]
            owners = [
                [
                    (e.get("match"), e.get("max_ndim"), e["optimizer"].get("_target_"))
                    for e in own
                    if "optimizer" in e
                ]
                for own in groups
            ]
            is_stored = owners[0] != owners[1] or not is_torchs
        if key == "phases":
            is_stored = stored_part(run.config) != stored_part(config)
        if key in ("init_from", "init_skip", "optimizer._target_", "model._target_") or is_stored:
            start_over = path_override("init_from", run.path)
            raise UserError(
                f"a fork takes over the weights and the optimizer's state, so {key} cannot change."
                f"\nTrain a new run with {start_over}, or from a checkpoint's folder."
            )


# The weights of any step, for `--step` of export, evaluate and predict.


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

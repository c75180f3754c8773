"""Rebuilding a run's state at any step, in a copy of the run."""

import copy
import math
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...general_util.distributed.topology import detect_launcher
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.identity import moved
from ..config.job import Job
from ..config.schema import Node
from ..runs import code
from ..runs.checkpoint import (
    MANIFEST,
    DamagedCheckpoint,
    checkpoint_path,
    open_checkpoint,
    saved_steps,
)
from ..runs.metrics import finite_or_none
from ..runs.progress import Progress
from ..runs.record_writer import RecordWriter
from ..runs.run_folder import METRICS, TRAINED_SAMPLES, read_history
from ..runs.stored_run import StoredRun, open_run
from .start import start

log = get_child_logger("rebuild")
_CHOICES = ("precision", "layout", "threads")
_SIZES = ("eval_micro_batch_size", "max_micro_batch_size", "max_eval_batch_size")


class RebuildFailed(Exception):
    """The job has already said why."""

    def __init__(self, status: int) -> None:
        self.status = status


def check_step(run: StoredRun, step: int, lowest: int) -> None:
    if detect_launcher(os.environ) in ("torchrun", "deepspeed", "mpirun", "pods"):
        raise UserError("this command starts its own ranks.\nRun it without a launcher.")
    if not run.stored.has_started:
        raise UserError(f"{run.path} failed before its first step, so it has no steps.")
    logged = [line["step"] for line in run.history()[-1:]]
    last = max(run.stored.step, *logged, *saved_steps(run.path), 0)
    if not lowest <= step <= last:
        raise UserError(
            f"{run.path} has reached step {last}, so it has no step {step}.\n"
            f"Give a --step from {lowest} to {last}."
        )


def copy_up_to(run: StoredRun, step: int, folder: Path) -> None:
    """Fill `folder` with the run as it was at its last sound checkpoint up to `step`."""
    progress, copied = Progress(), False
    for saved in reversed(saved_steps(run.path)):
        if saved > step or (copied and saved != progress.best_step):
            continue
        try:
            checkpoint = open_checkpoint(checkpoint_path(run.path, saved))
        except DamagedCheckpoint as error:
            log.warning(f"{error} An earlier one is used.")
            continue
        for path in [*checkpoint.files, checkpoint.path / MANIFEST]:
            target = folder / path.relative_to(run.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        if not copied:
            progress, copied = Progress(**checkpoint.progress), True
    with suppress(FileNotFoundError):
        shutil.copyfile(run.path / TRAINED_SAMPLES, folder / TRAINED_SAMPLES)
    for path in [*run.path.glob("code-*/"), *run.path.glob("tokenizer-*/")]:
        shutil.copytree(path, folder / path.name, symlinks=True)
    for attempt in run.attempts_before(step):
        if (run.path / (name := os.path.basename(attempt.get("git_diff") or ""))).is_file():
            shutil.copyfile(run.path / name, folder / name)
    with (folder / METRICS).open("wb") as copy, suppress(FileNotFoundError):
        with (run.path / METRICS).open("rb") as original:
            kept = original.read(progress.metrics_bytes)
        copy.write(kept[: kept.rfind(b"\n") + 1])
    writer = RecordWriter(folder, run.stored)
    writer.write_config(moved(run.config, folder))
    # The run may have halved its sizes only later.
    sizes = {key: value for key, value in run.attempt(step + 1).items() if key in _SIZES}
    known = ("step", "best_step", "stale_evaluations")
    writer.update(
        **{key: getattr(progress, key) for key in known},
        status="interrupted",
        error=None,
        metrics={name: finite_or_none(value) for name, value in progress.metrics.items()},
        best_value=finite_or_none(progress.best_value),
        checkpoint_step=progress.step or None,
        attempts=run.attempts_before(step),
        choices=run.stored.choices | sizes,
        stopped_early=False,
        stopped_by_callback=False,
        final_step=None,
        checksums={},
        sweep_keys=[],
        rungs=[],
    )


def cut_of_step(run: StoredRun, step: int) -> tuple[int, str | None] | None:
    """The `Job.cut` that gives the micro-batches that `step` had, on whichever ranks."""
    attempt = run.attempt(step)
    if "micro_batch_size" not in attempt:
        return None
    return attempt["micro_batch_size"], attempt.get("norms_see", "micro_batch")


def config_of_step(run: StoredRun, step: int, folder: Path) -> Node:
    """The config under which `step` was trained, for running it again on this machine."""
    attempt = run.attempt(step)
    settings = attempt.get("settings", {})
    kept = {key: settings[key] for key in ("trainer", "engine", "tensor_plan") if key in settings}
    config = copy.deepcopy(moved(run.config | kept, folder))
    config["trainer"] |= {key: attempt[key] for key in _CHOICES if key in attempt}
    config["trainer"] |= {"plot": False, "profile": False, "keep_checkpoints": 1}
    dist = config["dist"] | attempt.get("mesh", {})
    engine = attempt.get("engine", config["engine"]["name"])
    config["dist"] = on_this_machine(dist, attempt.get("world_size", dist["nproc"]))
    return config | {"engine": config["engine"] | {"name": engine}, "logger": None}


def on_this_machine(dist: Node, ranks: int) -> Node:
    kept = ("backend", "timeout_s", "tensor_parallel", "pipeline_parallel")
    return {key: dist[key] for key in kept} | {"name": "vanilla", "nproc": ranks}


def advance(
    run: StoredRun, folder: Path, step: int, code_choice: str, dist: Node | None = None
) -> None:
    """Train the copy in `folder` up to `step`, each stretch as the run itself trained it.

    `dist` replaces the run's ranks, where those cannot be started here.
    """
    reached = open_run(folder).stored.step
    if reached < step:
        log.info(f"Rebuilding steps {reached + 1} to {step} of {run.path}")
    ends = {attempt["start_step"] for attempt in run.stored.attempts} | {step}
    for end in sorted(end for end in ends if reached < end <= step):
        config = config_of_step(run, end, folder)
        check_is_own_step(run, reached)
        config["dist"] = {**config["dist"], **dist} if dist else config["dist"]
        RecordWriter(folder).write_config(config)
        job = Job("train", config, pause_at=end, cut=cut_of_step(run, end))
        job = with_chosen_code(job, run, folder, end, code_choice)
        if status := start(job):
            raise RebuildFailed(status)


def check_is_own_step(run: StoredRun, reached: int) -> None:
    if (parent := run.stored.parent) and reached < parent["step"]:
        raise UserError(
            f"the steps up to {parent['step']} of {run.path} are those of its parent, whose recipe "
            f"may differ.\nUse the parent for them: {parent['path']}"
        )


def with_chosen_code(job: Job, run: StoredRun, folder: Path, step: int, choice: str) -> Job:
    """The snapshot is taken from the copy, which may outlive the run."""
    return code.with_code_of(replace(run, path=folder), job, step) if choice == "run" else job


def check_rebuilt(run: StoredRun, folder: Path, step: int) -> None:
    """Refuses a state that is not the run's, unless its kernels never promised to repeat."""
    if (parted := first_difference(run, folder)) is None:
        return
    cause = f"the rebuilt loss differs from the logged one from step {parted} on"
    trainer, attempt = config_of_step(run, parted, folder)["trainer"], run.attempt(parted)
    if attempt.get("device", "cpu") == "cpu" or trainer["deterministic"]:
        steps = ", ".join(map(str, saved_steps(run.path))) or "none"
        raise UserError(
            f"{cause}, so step {step} of {run.path} cannot be rebuilt.\n"
            f"Give a --step that has a checkpoint ({steps}). anyrank verify may find the cause."
        )
    log.warning(f"{cause}: on a GPU, a run repeats exactly only with trainer.deterministic=true.")


def first_difference(run: StoredRun, folder: Path) -> int | None:
    """The first step whose logged training loss the copy does not repeat."""
    logged = {line["step"]: line["train/loss"] for line in run.history() if "train/loss" in line}
    for line in read_history(folder):
        own, theirs = line.get("train/loss"), logged.get(line["step"])
        if own is not None and theirs is not None and not math.isclose(own, theirs, rel_tol=1e-6):
            return line["step"]
    return None

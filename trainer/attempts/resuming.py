"""Whether a job may go on in a folder, and with which of the earlier settings. Imports no torch."""

import copy
import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...general_util.distributed.slurm import own_job_id
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.identity import differences, flatten, identity, is_within
from ..config.job import Job, path_override
from ..config.schema import Node
from ..storage import code, modules, run_identity
from ..storage.integrity import EMA_WEIGHTS, STATE, is_intact, resume_command
from ..storage.run_folder import (
    CHECKPOINTS,
    CONFIG,
    METRICS,
    RECORD,
    WEIGHTS,
    NewerFormat,
    Run,
    holds_run,
    open_run,
)
from ..storage.run_identity import Identity, some_of
from . import starting_weights
from .progress import Length, Progress

log = get_child_logger("code")
# A run may go on with other values of these, but its results are not those that they would give.
_CHANGE_RESULTS = (
    "callbacks",
    "metrics",
    "trainer.precision",
    "trainer.eval_precision",
    "trainer.micro_batch_size",
    "trainer.group_by_length",
    "trainer.max_eval_batches",
)


def earlier_run(job: Job) -> Run | None:
    """The run that the job would continue. Refuses a folder that belongs to something else."""
    folder = job.folder
    if not holds_run(folder):
        _check_unused(folder)
        return None
    run = _open_own(folder)
    if not run.stored.has_started or _failed_at_once(run):
        return None
    changes = differences(identity(run.config), identity(job.config))
    if job.settings.trainer.bitwise and not changes:
        # Each of the choices changes the bits, so a bitwise run keeps them all.
        asked = {
            key: job.config["trainer"][key]
            for key in run.stored.choices.keys() & job.config["trainer"].keys()
        }
        asked = {key: value for key, value in asked.items() if value not in (None, "auto")}
        fixed = {key: run.stored.choices[key] for key in asked}
        changes = differences(flatten({"trainer": fixed}), flatten({"trainer": asked}))
    if changes:
        override = path_override("init_from", folder)
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{folder} holds another experiment. These keys differ:{listed}\n"
            f"Choose another run_dir; add {override} to start from its weights."
        )
    return run


def _open_own(folder: Path) -> Run:
    """Other programs write a run.json and a config.yaml too."""
    try:
        run = open_run(folder)
    except NewerFormat:
        raise
    except UserError as error:
        raise UserError(f"{str(error).splitlines()[0]}\nChoose another run_dir.") from error
    is_own = all(isinstance(run.config.get(group), dict) for group in ("model", "data", "trainer"))
    if not (is_own and (run.is_recovered or b'"format_version"' in (folder / RECORD).read_bytes())):
        raise UserError(f"{folder} holds another program's results.\nChoose another run_dir.")
    return run


def _failed_at_once(run: Run) -> bool:
    """Such a run holds nothing, so the fixed experiment may take its folder."""
    has_lines = (run.path / METRICS).exists() and (run.path / METRICS).stat().st_size > 0
    return run.status == "failed" and not has_lines and not (run.path / CHECKPOINTS).exists()


def _check_unused(folder: Path) -> None:
    written = WEIGHTS, EMA_WEIGHTS, STATE, METRICS, CHECKPOINTS, CONFIG
    for name in (*written, "curves.png", "multirun.yaml"):
        path = folder / name
        # A kill between writing config.yaml and run.json leaves the lock file too.
        if path.exists() and not (name == CONFIG and (folder / ".lock").exists()):
            raise UserError(
                f"{folder} holds {name} but no {RECORD}, so it is no run to go on with.\n"
                "Choose another run_dir."
            )


def is_complete(run: Run, job: Job) -> bool:
    """Whether the job need not even start. If its data may have changed, it starts to compare."""
    data = job.settings.data
    # A wait in the queue is too dear for comparing a published set with itself.
    is_published = data.source.is_published and data.root == run.config["data"]["root"]
    is_fixed = is_published and job.settings.dist.name == "slurm"
    return has_results(run, job) and (is_fixed or not may_have_other_data(job))


def planned_steps(run: Run, job: Job) -> int:
    """The job's length, for a run that has started. Only the run knows how long a sampler goes."""
    limits = [key for key in job.config["trainer"] if key.startswith("max_")]
    if all(job.config["trainer"][key] == run.config["trainer"].get(key) for key in limits):
        return run.stored.total_steps
    if job.settings.trainer.max_tokens:  # Only the data can say where other limits end the run.
        return run.stored.total_steps + 1
    return Length.of(job.settings.trainer, run.stored.steps_per_epoch).total_steps


def may_have_other_data(job: Job) -> bool:
    return not (job.settings.data.source.is_generated or job.settings.data.allow_changed)


def has_results(run: Run, job: Job) -> bool:
    """Whether the run is finished, as the job would finish it on the same data.

    Refuses results that would be taken for the job's, and are not. Only a run that someone
    resumes by hand may go on with other code, callbacks or precision.
    """
    if run.is_recovered:
        return False
    stored, trainer = run.stored, job.settings.trainer
    length = Length(stored.steps_per_epoch, planned_steps(run, job), trainer.patience)
    # A callback's request to stop holds until the run is given another length.
    stopped = stored.stopped_by_callback and length.total_steps == stored.total_steps
    progress = Progress(stored.step, stale_evaluations=stored.stale_evaluations)
    is_over = run.status == "finished" and (stopped or length.is_over(progress))
    # If not, resuming writes them again from the last checkpoint.
    final_weights = continued_config(job.config, run)["trainer"]["final_weights"]
    step = replace(trainer, final_weights=final_weights).final_step(stored.step, stored.best_step)
    is_whole = is_over and step == stored.final_step
    is_whole = is_whole and all(is_intact(run, name) for name in {WEIGHTS, *stored.checksums})
    if is_over or (job.in_sweep and stored.checkpoint_step):
        _check_is_same(run, job, length, is_over)
        if is_whole or not is_over:
            starting_weights.check_unchanged(
                job, stored, "Restore them, or choose another run_dir."
            )
    return is_whole


def _check_is_same(run: Run, job: Job, length: Length, is_over: bool) -> None:
    advice = "Choose another run_dir"
    if not is_over:
        advice += f", or go on by hand with {resume_command(run.path)}"
    if changes := _changed_settings(run, job, length, is_over):
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(f"{run.path} was trained with other settings:{listed}\n{advice}.")
    changed = changed_modules(run, with_code_from_before_requeue(job))
    if changed and not job.settings.allow_changed_code:
        raise UserError(
            f"the code has changed since {run.path} was trained: {some_of(changed)}.\n{advice}. "
            "If the change cannot alter the results, add allow_changed_code=true."
        )


def _changed_settings(run: Run, job: Job, length: Length, is_over: bool) -> list[str]:
    before, after = flatten(run.config), flatten(continued_config(job.config, run))
    for key in ("precision", "micro_batch_size"):  # Naming what was chosen changes nothing.
        if after[f"trainer.{key}"] == run.stored.choices.get(key):
            after[f"trainer.{key}"] = before.get(f"trainer.{key}")
    counted = [*_CHANGE_RESULTS]
    if is_over and length.total_steps < run.stored.total_steps:
        counted += ["trainer.max_epochs", "trainer.max_steps"]
    if is_over and (length.patience or math.inf) < (before.get("trainer.patience") or math.inf):
        counted.append("trainer.patience")
    # A run may be older than one of the trainer's keys.
    keys = [k for k in before | after if k in before or not is_within(k, "trainer")]
    keys = [key for key in keys if is_within(key, *counted)]
    return differences(*({key: flat.get(key) for key in keys} for flat in (before, after)))


def changed_modules(run: Run, job: Job, step: int | None = None) -> list[str]:
    """Those that trained `step`, or the last attempt, and that the job would find changed."""
    then, snapshot = Identity.of(run, step), code.snapshot_of(run, step)
    folders = [*job.import_paths, job.working_dir, *(snapshot.import_paths if snapshot else ())]
    in_use = code.snapshot_in_use(job)
    now = modules.as_they_are(then.code, folders, counts_loaded=not in_use)
    return run_identity.differences(then, Identity(then.config, now)).code


def warn_of_changed_code(run: Run, job: Job, step: int | None = None) -> None:
    if changed := changed_modules(run, job, step):
        log.warning(f"the code has changed since this run was trained: {some_of(changed)}.")


def with_code_from_before_requeue(job: Job) -> Job:
    """A batch script of the user's own runs its command again, on whatever code is there by now."""
    if job.kind == "train" and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        with suppress(UserError):
            run = open_run(job.folder)
            job_ids = [attempt.get("slurm_job") for attempt in run.stored.attempts[-1:]]
            if own_job_id(os.environ) in job_ids and not code.snapshot_in_use(job):
                return code.with_code_of(run, job)
    return job


def describe_complete(run: Run) -> str:
    key = "trainer.max_tokens" if run.config["trainer"].get("max_tokens") else "trainer.max_epochs"
    if run.stored.stopped_early and not run.stored.stopped_by_callback:
        key = "trainer.patience"
    if run.stored.step == run.config["trainer"].get("max_steps"):
        key = "trainer.max_steps"
    return (
        f"{run.path} is already finished, at step {run.record['step']}: nothing to do. "
        f"Raise {key} to extend it."
    )


def continued_config(config: Node, run: Run) -> Node:
    """The job's config, with what the earlier attempts set and this one leaves open."""
    config = copy.deepcopy(config)
    trainer, stored = config["trainer"], run.config["trainer"]
    for key in ["micro_batch_size", "threads"] if trainer["bitwise"] else ["micro_batch_size"]:
        trainer[key] = trainer[key] or stored.get(key)
    trainer["final_weights"] = trainer.get("final_weights") or stored.get("final_weights")
    if trainer["precision"] == "auto":
        trainer["precision"] = stored["precision"]
    return config

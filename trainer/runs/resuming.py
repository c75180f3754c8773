"""Whether a job may go on in a folder, and with which of the earlier settings. Imports no torch."""

import copy
import math
import os
import re
from contextlib import suppress
from dataclasses import replace

from ...general_util import UserError, log
from ...general_util.distributed.slurm import current_job_id
from ..config import Job, Node, flatten, is_within, path_override
from ..config.identity import differences
from ..config.recipe import with_recipe
from ..config.schema import TIMM
from ..config.targets import OBJECT_PINS
from . import code, pinning, project, run_folder, trust
from .checkpoint import saved_steps
from .progress import Length, Progress, step_of_rung
from .run_folder import CHECKPOINTS, CONFIG, LOCK, METRICS, RECORD, RESULTS, WEIGHTS, resume_command
from .stored_run import StoredRun, find_run, open_run

_OF_DATASET = re.compile(r"data\.(train|val|test)(\.[\w-]+)?('s \w+)?")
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


def earlier_run(job: Job) -> StoredRun | None:
    """The run that the job would continue. Refuses a folder that belongs to something else."""
    if not run_folder.holds_run(folder := job.folder):
        for name in (*RESULTS, CONFIG, "curves.png", "multirun.yaml"):
            # A kill between writing config.yaml and run.json leaves the lock file too.
            if (folder / name).exists() and not (name == CONFIG and (folder / LOCK).exists()):
                raise UserError(
                    f"{folder} holds {name} but no {RECORD}, so it is no run to go on with.\n"
                    "Choose another run_dir."
                )
        return None
    # Other programs write a run.json and a config.yaml too.
    try:
        run = open_run(folder)
    except UserError as error:
        raise UserError(f"{error}\nChoose another run_dir.") from error
    groups = [run.config.get(group) for group in ("model", "data", "trainer")]
    is_versioned = run.is_recovered or b'"format_version"' in (folder / RECORD).read_bytes()
    if not (is_versioned and all(isinstance(group, dict) for group in groups)):
        raise UserError(f"{folder} holds another program's results.\nChoose another run_dir.")
    has_lines = (folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0
    holds_nothing = not has_lines and not (folder / CHECKPOINTS).exists()
    if not run.stored.has_started or (run.status == "failed" and holds_nothing):
        return None  # The corrected experiment may take its folder.
    if changes := _changed_experiment(run, job) or _changed_normalization(run, job):
        listed = "\n  ".join(changes)
        advice = f"add {path_override('init_from', folder)} to start from its weights."
        pins = {key: flatten(run.config).get(key) for key in (c.split(":")[0] for c in changes)}
        if all(key in OBJECT_PINS or key.endswith(".revision") for key in pins):
            advice = (
                "or, if an object differs only by a random draw or a cache, or the model on the "
                f"Hub has changed, go on with the overrides {pins}, as ++KEY=VALUE."
            )
        raise UserError(
            f"{folder} holds another experiment. These keys differ:\n  {listed}\n"
            f"Choose another run_dir; {advice}"
        )
    return run


def _changed_experiment(run: StoredRun, job: Job) -> list[str]:
    then = pinning.Inputs.of_config(run.config, run.stored.files)
    files = pinning.files_of(job) if then.files else {}  # A file may only have moved.
    changes = pinning.differences(then, pinning.Inputs.of_config(job.config, files)).config
    if changes or not job.settings.trainer.bitwise:
        return changes
    # Each of the choices changes the bits, so a bitwise run keeps them all.
    trainer, choices = job.config["trainer"], run.stored.choices
    asked = [key for key in choices if trainer.get(key) not in (None, "auto")]
    return differences(*({f"trainer.{k}": side[k] for k in asked} for side in (choices, trainer)))


def _changed_normalization(run: StoredRun, job: Job) -> list[str]:
    """The configs show the source's default mean, whether it was typed or left to the model."""
    data, used = job.config["data"], run.stored.data or {}
    then, now = (set(node.get("from_model") or ()) for node in (run.config["data"], data))
    typed = [key for key in sorted(then - now) if used.get(key) not in (None, data.get(key))]
    # Only timm is known to have a mean before the model is built.
    untyped = sorted(now - then) if job.settings.model.get("_target_") == TIMM else []
    changes = {key: data.get(key) for key in typed} | dict.fromkeys(untyped, "from the model")
    return [f"data.{key}: {used.get(key)} -> {value}" for key, value in changes.items()]


def is_complete(run: StoredRun, job: Job) -> bool:
    """Whether the job need not even start. If its data may have changed, it starts to compare."""
    data = job.settings.data
    # A wait in the queue is too dear for comparing a published set with itself.
    is_published = data.source.is_published and data.root == run.config["data"]["root"]
    is_fixed = is_published and job.settings.dist.name == "slurm"
    return has_results(run, job) and (is_fixed or not may_have_other_data(job))


def planned_steps(run: StoredRun, job: Job) -> int:
    """The job's length, for a run that has started. Only the run knows how long a sampler goes."""
    limits = ("max_epochs", "max_steps", "max_tokens")
    if all(job.config["trainer"].get(key) == run.config["trainer"].get(key) for key in limits):
        return run.stored.total_steps
    if job.settings.trainer.max_tokens:  # Only the data can say where other limits end the run.
        return run.stored.total_steps + 1
    sizes = (run.stored.data or {}).get("sizes") or {}
    job = replace(job, config=with_recipe(job.config, sizes.get("train", 1)))
    return Length.of(job.settings.trainer, run.stored.steps_per_epoch).total_steps


def may_have_other_data(job: Job) -> bool:
    return not (job.settings.data.source.is_generated or job.settings.data.allow_changed)


def has_results(run: StoredRun, job: Job) -> bool:
    """Whether the run is finished, as the job would finish it on the same data.

    Refuses results that would be taken for the job's, and are not. Only `anyrank resume`, and
    the command of a run that has failed, go on with other code or starting weights.
    """
    if run.is_recovered:
        return False
    stored, trainer = run.stored, job.settings.trainer
    length = Length(stored.steps_per_epoch, planned_steps(run, job), trainer.patience)
    # A callback's request to stop holds until the run is given another length.
    stopped = stored.stopped_by_callback and length.total_steps == stored.total_steps
    progress = Progress(stored.step, stale_evaluations=stored.stale_evaluations)
    # The evaluation that the clock brought about does not count towards the patience.
    has_ended = not stored.out_of_time and (stopped or length.is_over(progress))
    has_time = stored.seconds_left(trainer.max_minutes) > 0
    is_over = run.status == "finished" and (has_ended or not has_time)
    # If not, resuming writes them again from the last checkpoint.
    final_weights = with_recipe(continued_config(job.config, run))["trainer"]["final_weights"]
    step = replace(trainer, final_weights=final_weights).final_step(stored.step, stored.best_step)
    intact = map(run.is_intact, {WEIGHTS, *stored.checksums})
    is_whole = is_over and step == stored.final_step and all(intact)
    advice = f"Choose another run_dir, or go on by hand with {resume_command(run.path)}"
    advice = "Choose another run_dir" if is_over else advice
    has_saved = bool(saved_steps(run.path))
    is_compared = is_over or (job.in_sweep and has_saved)
    if is_compared and (changes := _changed_settings(run, job, length, is_over)):
        listed = "\n  ".join(changes)
        raise UserError(f"{run.path} was trained with other settings:\n  {listed}\n{advice}.")
    # A requeued job has its run's code, unless the run has only just come from a bucket.
    has_own_code = _is_requeued(run) and (job.snapshot or not job.settings.remote)
    is_asked_again = job.is_composed and run.status != "failed" and not has_own_code
    if is_compared or (is_asked_again and has_saved):
        changed = changed_modules(run, job)
        of_data = [name for name in changed if _OF_DATASET.fullmatch(name)]
        of_code = [name for name in changed if name not in of_data]
        for what, names, key, is_allowed in (
            ("code", of_code, "allow_changed_code", job.settings.allow_changed_code),
            ("data", of_data, "data.allow_changed", job.settings.data.allow_changed),
        ):
            if names and not is_allowed:
                raise UserError(
                    f"the {what} has changed since {run.path} was trained: "
                    f"{pinning.some_of(names)}.\n{advice}. To take the run regardless, add "
                    f"{key}=true."
                )
        if stored.files and (is_whole or not is_over):
            now, since = pinning.files_of(job), f"{run.path} was trained"
            pinning.check_unchanged(stored.files, now, since, f"{advice}, or restore them.")
    return is_whole


def _changed_settings(run: StoredRun, job: Job, length: Length, is_over: bool) -> list[str]:
    before, after = flatten(run.config), flatten(continued_config(job.config, run))
    for key in ("precision", "micro_batch_size"):  # Naming what was chosen changes nothing.
        if after[f"trainer.{key}"] == run.stored.choices.get(key):
            after[f"trainer.{key}"] = before.get(f"trainer.{key}")
    # A run that is over has gone further than lower limits would have let it.
    minutes = job.settings.trainer.max_minutes
    is_lower = {
        "max_epochs": length.total_steps < run.stored.total_steps,
        "max_steps": length.total_steps < run.stored.total_steps,
        "patience": (length.patience or math.inf) < (before.get("trainer.patience") or math.inf),
        "max_minutes": (minutes or math.inf) < (before.get("trainer.max_minutes") or math.inf)
        and run.stored.seconds_left(minutes) <= 0,
    }
    counted = [*_CHANGE_RESULTS, *(f"trainer.{k}" for k in is_lower if is_over and is_lower[k])]
    # A key that the run's config lacks had no value that could differ.
    keys = [k for k in before | after if k in before or not is_within(k, "trainer")]
    keys = [key for key in keys if is_within(key, *counted)]
    # Another metric has another best step. Leaving it out matters only if it chose the weights.
    for key in ("optimized_metric", "optimized_mode") if is_over else ():
        asked = getattr(job.settings, key)
        matters = asked not in (None, "auto") or run.stored.final_step != run.stored.step
        if matters and asked != run.record[key]:
            keys.append(key)
    return differences(*({key: flat.get(key) for key in keys} for flat in (before, after)))


def changed_modules(run: StoredRun, job: Job, step: int | None = None) -> list[str]:
    """Those that trained `step`, or the last attempt, and that the job would find changed."""
    then, snapshot = pinning.Inputs.of_run(run, step), run.snapshot(step)
    folders = [*job.import_paths, job.working_dir, *(snapshot.import_paths if snapshot else ())]
    now = project.current_checksums(then.code, folders, counts_loaded=not job.snapshot)
    now |= project.definitions_of(run.config).checksums
    return pinning.differences(then, pinning.Inputs(code=now)).code


def warn_of_changed_code(run: StoredRun, job: Job, step: int | None = None) -> None:
    if changed := changed_modules(run, job, step):
        log.warning(f"the code has changed since this run was trained: {pinning.some_of(changed)}.")


def as_before_requeue(job: Job) -> Job:
    """A batch script of the user's runs its command again, on whatever code is there by now."""
    if job.kind == "train" and requeued_job_id():
        with suppress(UserError):
            run = open_run(job.folder)
            if _is_requeued(run) and (not job.settings.remote or trust.trusts(run, run.attempt())):
                job = replace(job, config=pinning.with_commits_of(run.config, job.config))
                return job if code.snapshot_in_use(job) else code.with_code_of(run, job)
    return job


def requeued_job_id() -> str | None:
    return current_job_id(os.environ) if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None


def _is_requeued(run: StoredRun) -> bool:
    job_id = requeued_job_id()
    return bool(job_id) and run.attempt().get("slurm_job") == job_id


def describe_complete(run: StoredRun) -> str:
    return (
        f"{run.path} is already finished, at step {run.stored.step}: nothing to do. To extend it, "
        "raise trainer.max_epochs, or whichever limit has ended it."
    )


def continued_config(config: Node, run: StoredRun) -> Node:
    """The job's config, with what the earlier attempts set and this one leaves open."""
    config = copy.deepcopy(config)
    trainer, stored = config["trainer"], run.config["trainer"]
    for key in ["micro_batch_size", "threads"] if trainer["bitwise"] else ["micro_batch_size"]:
        trainer[key] = trainer[key] or stored.get(key)
    trainer["final_weights"] = trainer.get("final_weights") or stored.get("final_weights")
    if trainer["precision"] == "auto":
        trainer["precision"] = stored["precision"]
    return config


def has_reached_target(job: Job) -> bool:
    """Whether the job's run has come as far as the job was to take it."""
    if not (run := find_run(job.folder)):
        return False
    if run.status != "interrupted":
        return run.status == "finished"
    if job.rung:
        step = step_of_rung(run.stored.total_steps, job.rung)
        return run.stored.step > step or run.stored.rung_at(step) is not None
    return job.is_rebuilding

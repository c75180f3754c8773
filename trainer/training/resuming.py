"""Whether a job may go on in a folder, and with which of the earlier settings. Imports no torch."""

import copy
from contextlib import suppress
from pathlib import Path

from ...general_util.errors import UserError
from ..config.identity import differences, flatten, identity
from ..config.job import Job, path_override
from ..config.schema import Node
from ..storage.integrity import is_intact
from ..storage.run_folder import (
    CHECKPOINTS,
    CONFIG,
    METRICS,
    RECORD,
    WEIGHTS,
    Run,
    holds_run,
    open_run,
)
from .progress import Length, Progress


def earlier_run(job: Job) -> Run | None:
    """The run that the job would continue. Refuses a folder that belongs to something else."""
    folder = job.folder
    if not holds_run(folder):
        _check_unused(folder)
        return None
    run = open_run(folder)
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


def _failed_at_once(run: Run) -> bool:
    """Such a run holds nothing, so the fixed experiment may take its folder."""
    has_lines = (run.path / METRICS).exists() and (run.path / METRICS).stat().st_size > 0
    return run.status == "failed" and not has_lines and not (run.path / CHECKPOINTS).exists()


def _check_unused(folder: Path) -> None:
    for name in (WEIGHTS, METRICS, CHECKPOINTS, CONFIG, "multirun.yaml"):
        path = folder / name
        # A kill between writing config.yaml and run.json leaves the lock file too.
        if path.exists() and not (name == CONFIG and (folder / ".lock").exists()):
            raise UserError(
                f"{folder} holds {name} but no {RECORD}, so it is no run to go on with.\n"
                "Choose another run_dir."
            )


def is_complete(run: Run, job: Job) -> bool:
    if run.status != "finished" or run.is_recovered:
        return False
    if not all(is_intact(run, name) for name in {WEIGHTS, *run.stored.checksums}):
        return False  # Resuming writes them again from the last checkpoint.
    data = job.settings.data
    if data.name == "image_folder" and data.root != run.config["data"]["root"]:
        return False  # Only the fingerprint can tell moved images from other ones.
    length = Length.of(job.settings.trainer, run.stored.steps_per_epoch)
    stored = run.stored
    # A callback's request to stop holds until the run is given another length.
    stopped = stored.stopped_by_callback and length.total_steps == stored.total_steps
    progress = Progress(stored.step, stale_evaluations=stored.stale_evaluations)
    return stopped or length.is_over(progress)


def describe_complete(run: Run) -> str:
    key = "trainer.max_epochs"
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
    if trainer["precision"] == "auto":
        trainer["precision"] = stored["precision"]
    return config


def init_from_path(job: Job) -> Path:
    """A relative path means what it meant where the run was first started."""
    asked, started_in = job.config["init_from"], job.working_dir
    with suppress(UserError):
        run = open_run(job.folder)
        if run.stored.attempts and run.config["init_from"] == asked:
            started_in = run.stored.attempts[0]["working_dir"]
    return started_in / Path(str(asked)).expanduser()

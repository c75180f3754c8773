"""Where `init_from` leads, and whether it still holds what a run started from."""

from contextlib import suppress
from pathlib import Path

from ...general_util.errors import UserError
from ..config.identity import flatten
from ..config.job import Job
from ..config.schema import Node
from ..storage import run_identity
from ..storage.record import Record
from ..storage.run_folder import open_run, read_record
from ..storage.run_identity import Identity, weights_checksum


def init_from_path(job: Job) -> Path:
    """A relative path means what it meant where the run was first started."""
    asked, started_in = job.config["init_from"], job.working_dir
    with suppress(UserError):
        run = open_run(job.folder)
        if run.stored.attempts and run.config["init_from"] == asked:
            started_in = run.stored.attempts[0]["working_dir"]
    return started_in / Path(str(asked)).expanduser()


def starting_data(job: Job) -> Node | None:
    """The data's description in the run that `init_from` names, or names a part of."""
    if job.config.get("init_from"):
        path = init_from_path(job).resolve()
        for folder in (path, *path.parents[:3]):  # A checkpoint's files lie three deep.
            with suppress(UserError, OSError):
                return read_record(folder).data
    return None


def has_teacher(config: Node) -> bool:
    """A copy of ${model} in the task, which takes the weights of init_from whenever it is built."""
    nodes = [node for node in config["task"].values() if isinstance(node, dict)]
    return any(flatten(node) == flatten(config["model"]) for node in nodes)


def checksum(job: Job) -> str | None:
    return weights_checksum(init_from_path(job)) if job.config.get("init_from") else None


def checked(job: Job, stored: Record | None, resumes: bool) -> str | None:
    """The checksum to record. Refuses a job that would read other weights than its run has."""
    if not stored:
        return checksum(job)
    if resumes and not has_teacher(job.config):
        return stored.init_sha256
    # Any other run without a checkpoint simply starts again.
    if resumes or stored.parent or job.kind != "train" or "pause_at" in job.options:
        needs = "its teacher is made from them" if resumes else "its first steps need them"
        check_unchanged(job, stored, f"Put the earlier weights back there: {needs}.")
    return checksum(job)


def check_unchanged(job: Job, stored: Record, advice: str) -> None:
    then = Identity({}, starting_weights=stored.init_sha256)
    now = Identity({}, starting_weights=stored.init_sha256 and checksum(job))
    if run_identity.differences(then, now).starting_weights:
        raise UserError(
            f"the weights in {init_from_path(job)}, which init_from names, have changed since "
            f"this run started from them.\n{advice}"
        )

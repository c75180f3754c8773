"""Where `init_from` leads, and what takes its weights."""

from contextlib import suppress
from pathlib import Path

from ...general_util.errors import UserError
from ..config.identity import flatten
from ..config.job import Job
from ..config.schema import Node
from ..storage.run_folder import open_run, read_record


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

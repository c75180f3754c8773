"""A submitted job gets its secrets through sbatch's environment, which SLURM keeps for requeues."""

import os
import re

from ...config.identity import is_within
from ...config.job import Job
from ...config.secrets import MARK, for_shell, marks_in, revealed

_MAY_GO_UNUSED = ("vars", "data.mirror", "engine")
_EXPORTED = re.compile(rf"(\w+)=({MARK.pattern})")


def check_secrets(job: Job) -> None:
    """Better now than after a wait in the queue."""
    for key, variable in marks_in(job.config):
        is_needed = job.kind == "train" and not is_within(key, *_MAY_GO_UNUSED)
        if is_needed or is_within(key, "model", "dist"):
            revealed(f"<secret ${variable}>", key, job.variables)


def setup_lines(job: Job) -> list[str]:
    return [for_shell(MARK.sub(_whole_mark, line)) for line in job.settings.dist.setup]


def _whole_mark(mark: re.Match[str]) -> str:
    """A shell cannot pick the password out of a URL, so that gets a variable of its own."""
    return f"<secret ${_variable_of(mark)}>"


def _variable_of(mark: re.Match[str]) -> str:
    name = mark["variable"]
    return f"ANYRANK_SECRET_{mark['part']}_OF_{name}" if mark["part"] else name


def export_option(job: Job, asked: object) -> str:
    """sbatch's --export, with the secrets' variables let through, and without their values."""
    names = _EXPORTED.sub(r"\1", str(asked)).split(",")
    if not job.variables or "ALL" in map(str.upper, names):
        return ",".join(names)
    kept = [name for name in names if name.upper() not in ("NONE", "NIL")]
    return ",".join(dict.fromkeys([*kept, *_variables(job)]))


def sbatch_environment(job: Job) -> dict[str, str]:
    variables = _variables(job)
    if asked := os.environ.get("SBATCH_EXPORT"):  # Some sites set it, and it wins over the script.
        variables["SBATCH_EXPORT"] = export_option(job, asked)
    return variables


def _variables(job: Job) -> dict[str, str]:
    dist, variables = job.settings.dist, dict(job.variables)
    marks = [(_variable_of(mark), mark[0]) for line in dist.setup for mark in MARK.finditer(line)]
    marks += [(found[1], found[2]) for found in _EXPORTED.finditer(str(dist.sbatch))]
    return variables | {name: revealed(mark, "dist", job.variables) or "" for name, mark in marks}

"""Asking SLURM about the cluster and its jobs. Works without accounting, so without sacct."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

from .. import RunError
from .topology import Environment

_NO_CONFIG = re.compile("could not establish a configuration source|DNS SRV lookup failed", re.I)
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"


class SlurmError(RunError):
    """A SLURM command is missing, failed or did not answer."""


def command(*words: str) -> str:
    try:
        done = subprocess.run(words, input="", capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{words[0]} did not answer: {error}") from error
    if done.returncode:
        raise SlurmError(f"{words[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def on_cluster(cluster: str | None) -> list[str]:
    """The option that sends a command to another cluster than the login node's own."""
    return [f"--clusters={cluster}"] if cluster else []


@dataclass(frozen=True)
class Partition:
    has_gpus: bool
    cpus: int
    """Those of its largest node."""


@cache
def list_partitions(cluster: str | None) -> dict[str, Partition] | None:
    """The default partition's name ends in `*`. None without SLURM."""
    if not (shutil.which("sbatch") and shutil.which("sinfo")):
        return None
    try:
        rows = _table("sinfo", cluster, "%P|%c|%G", "--exact")
    except SlurmError as error:
        named = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
        if not named and _NO_CONFIG.search(str(error)):
            return None
        raise SlurmError(
            f"the SLURM cluster does not answer ({error}).\n"
            "Try again later, or run on this machine with dist=vanilla."
        ) from error
    partitions: dict[str, Partition] = {}
    for name, cpus, resources in rows:
        known = partitions.get(name, Partition(False, 0))
        largest = max(known.cpus, int(re.sub(r"\D.*", "", cpus) or 0))
        partitions[name] = Partition(known.has_gpus or "gpu" in resources, largest)
    return partitions


def list_jobs(cluster: str | None = None) -> dict[str, tuple[str, str]]:
    """The state and the reason of each of this user's jobs, from one call to the controller."""
    rows = _table("squeue", cluster, "%i|%T|%r", "--all", "--states=all", f"--user={os.getuid()}")
    return {job_id: (state, reason) for job_id, state, reason in rows}


def _table(program: str, cluster: str | None, columns: str, *options: str) -> list[list[str]]:
    """Rows of three columns. With --clusters, lines that name the cluster come between them."""
    text = command(program, "--noheader", f"--format={columns}", *options, *on_cluster(cluster))
    return [line.split("|", 2) for line in text.splitlines() if line.count("|") >= 2]


def poll_interval(waited_s: float) -> float:
    """Sites forbid frequent calls. SLURM remembers an ended job for five minutes by default."""
    return min(max(waited_s / 4, 2), 60)


def current_job_id(env: Environment) -> str | None:
    """An array's last task has the whole array's id, so tasks go by ARRAY_TASK."""
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def parse_duration(text: str) -> int | None:
    """Seconds in any of sbatch's forms of a time, such as 90, 1:30:00 or 2-12; else None."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip())
    if not match:
        return None
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    seconds = sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=True))
    return int(days or 0) * 86400 + seconds


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str
    exit_status: int
    is_batch: bool
    limit_s: int | None
    elapsed_s: int


def has_ended(state: str) -> bool:
    return state in _ENDED.split()


def job_state(job_id: str, cluster: str | None = None) -> JobState | None:
    """None once SLURM has forgotten the job, some minutes after its end."""
    try:
        text = command("scontrol", *on_cluster(cluster), "show", "job", job_id)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    fields = dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", text))
    code, _, signal_number = fields.get("ExitCode", "0:0").partition(":")
    return JobState(
        state=fields.get("JobState", "UNKNOWN"),
        reason=fields.get("Reason", "None"),
        exit_status=int(code) or (128 + int(signal_number) if int(signal_number) else 0),
        is_batch=fields.get("BatchFlag", "0") != "0",
        limit_s=parse_duration(fields.get("TimeLimit", "")),
        elapsed_s=parse_duration(fields.get("RunTime", "")) or 0,
    )


def state_unless_ended(job_id: str, cluster: str | None = None) -> str | None:
    job = job_state(job_id, cluster)
    return job.state if job and not has_ended(job.state) else None

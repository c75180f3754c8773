"""What a run records of the code and the machines that ran it."""

import platform
import shlex
import subprocess
from contextlib import suppress
from datetime import datetime
from importlib import metadata

from ..general_util.files import write_text
from .config.schema import Node
from .job import Job

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_MAX_DIFF_BYTES = 8 * 2**20


def describe_attempt(job: Job, number: int) -> Node:
    """Also writes the uncommitted changes of the user's repository into the run folder."""
    commit = _git(job.working_dir, "rev-parse", "HEAD").strip() or None
    diff = _git(job.working_dir, "diff", "--no-ext-diff", "--no-color", "HEAD") if commit else ""
    diff_file = f"uncommitted-{number}.diff" if diff else None
    if diff_file:
        write_text(job.folder / diff_file, diff[:_MAX_DIFF_BYTES])
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "working_dir": job.working_dir,
        "git_commit": commit,
        "git_diff": diff_file,
        "versions": versions,
    }


def _git(folder: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            capture_output=True,
            timeout=20,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace") if done.returncode == 0 else ""

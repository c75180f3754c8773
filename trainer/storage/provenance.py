"""What a run records of the code and the machines that ran it."""

import platform
import shlex
import subprocess
from contextlib import suppress
from datetime import datetime
from importlib import metadata

from ...general_util.files import replacing
from ..config.job import Job
from ..config.schema import Node

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_MAX_DIFF_BYTES = 8 * 2**20
# A diff that `git apply` takes, whatever the user's git settings are.
_APPLICABLE = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"


def describe_attempt(job: Job, number: int) -> Node:
    """Also writes the uncommitted changes of the user's repository into the run folder."""
    commit = _git(job.working_dir, "rev-parse", "HEAD").decode().strip() or None
    diff = _git(job.working_dir, "diff", *_APPLICABLE.split(), "HEAD") if commit else b""
    diff_file = f"uncommitted-{number}.diff" if diff else None
    if diff_file:
        with replacing(job.folder / diff_file) as scratch:
            scratch.write_bytes(diff[:_MAX_DIFF_BYTES])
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


def _git(folder: str, *arguments: str) -> bytes:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            capture_output=True,
            timeout=20,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""

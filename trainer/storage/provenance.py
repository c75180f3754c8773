"""What a run records of the code and the machines that ran it."""

import platform
import shlex
import subprocess
from contextlib import suppress
from datetime import datetime
from importlib import metadata

from ...general_util.errors import UserError
from ...general_util.files import replacing
from ..config.job import Job
from ..config.schema import Node
from . import code
from .run_folder import open_run

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_MAX_DIFF_BYTES = 8 * 2**20
_GIT_STATE = ".git-state"
"""In a snapshot: a line with the commit, then the uncommitted changes."""
# A diff that `git apply` takes, whatever the user's git settings are.
_APPLICABLE = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"


def describe_attempt(job: Job, number: int) -> Node:
    """Also writes the user's code and its uncommitted changes into the run folder."""
    snapshot = keep_code(job)
    # What the repository holds by now says nothing about a job that runs from a snapshot.
    in_use = code.snapshot_in_use(job)
    commit, diff = _kept_git_state(in_use) if in_use else _git_state(job.working_dir)
    _keep_git_state(snapshot, commit, diff)
    diff_file = f"uncommitted-{number}.diff" if diff else None
    if diff_file:
        with replacing(job.folder / diff_file) as scratch:
            scratch.write_bytes(diff)
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "working_dir": job.working_dir,
        "code_sha256": snapshot.sha256,
        "code_dir": snapshot.path.name if snapshot.files else None,
        "git_commit": commit,
        "git_diff": diff_file,
        "versions": versions,
    }


def keep_code(job: Job) -> code.Snapshot:
    """Take a snapshot, and warn if the run in the job's folder had other code."""
    earlier = None
    with suppress(UserError):
        earlier = code.snapshot_of(open_run(job.folder))
    snapshot = code.take_snapshot(job, earlier)
    code.warn_of_changes(code.differences(earlier, snapshot) if earlier else [])
    return snapshot


def frozen(job: Job) -> Job:
    """The job with its code as it is now, for running later."""
    if code.snapshot_in_use(job):
        return job
    snapshot = keep_code(job)
    _keep_git_state(snapshot, *_git_state(job.working_dir))
    return code.with_snapshot(job, snapshot)


def _keep_git_state(snapshot: code.Snapshot, commit: str | None, diff: bytes) -> None:
    if snapshot.files and commit:
        with replacing(snapshot.path / _GIT_STATE) as scratch:
            scratch.write_bytes(f"{commit}\n".encode() + diff)


def _kept_git_state(snapshot: code.Snapshot) -> tuple[str | None, bytes]:
    with suppress(OSError):
        commit, _, diff = (snapshot.path / _GIT_STATE).read_bytes().partition(b"\n")
        return commit.decode(errors="replace"), diff
    return None, b""


def _git_state(folder: str) -> tuple[str | None, bytes]:
    commit = _git(folder, "rev-parse", "HEAD").decode().strip() or None
    diff = _git(folder, "diff", *_APPLICABLE.split(), "HEAD") if commit else b""
    return commit, diff[:_MAX_DIFF_BYTES]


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

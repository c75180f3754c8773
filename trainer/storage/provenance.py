"""What a run records of the code and the machines that ran it."""

import platform
import shlex
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.files import replacing
from ..config.job import Job
from ..config.schema import Node
from . import code, git
from .modules import ImportedModules
from .run_folder import open_run

_PACKAGES = "anyrank torch torchvision numpy hydra-core omegaconf deepspeed fairscale submitit"
_GIT_STATE = ".git-state"
"""In a snapshot: a line with the commit, then the uncommitted changes."""


def describe_attempt(job: Job, number: int, imported: ImportedModules) -> Node:
    """Also writes the user's code and its uncommitted changes into the run folder."""
    modules = imported.so_far()
    snapshot = keep_code(job, imported.sources)
    # What the repository holds by now says nothing about a job that runs from a snapshot.
    in_use = code.snapshot_in_use(job)
    commit, diff = (
        _kept_git_state(in_use) if in_use else git.state(job.working_dir, snapshot.configs)
    )
    _keep_git_state(snapshot, commit, diff)
    diff_file = f"uncommitted-{number}.diff" if diff else None
    if diff_file:
        with replacing(job.folder / diff_file) as scratch:
            scratch.write_bytes(diff)
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "working_dir": job.working_dir,
        "code_sha256": snapshot.sha256,
        "code_dir": snapshot.path.name if snapshot.files else None,
        "modules": modules,
        "definitions": imported.definitions.checksums,
        "git_commit": commit,
        "git_diff": diff_file,
        "versions": dict(package_versions()),
    }


@cache
def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def keep_code(job: Job, imported: dict[Path, bytes]) -> code.Snapshot:
    earlier = None
    with suppress(UserError):
        earlier = code.snapshot_of(open_run(job.folder))
    return code.take_snapshot(job, earlier, imported)


def frozen(job: Job) -> Job:
    """The job with its code as it is now, for running later."""
    return job if code.snapshot_in_use(job) else code.with_snapshot(job, freeze_code(job))


def freeze_code(job: Job) -> code.Snapshot:
    snapshot = keep_code(job, {})
    _keep_git_state(snapshot, *git.state(job.working_dir, snapshot.configs))
    return snapshot


def _keep_git_state(snapshot: code.Snapshot, commit: str | None, diff: bytes) -> None:
    if snapshot.files and commit:
        with replacing(snapshot.path / _GIT_STATE) as scratch:
            scratch.write_bytes(f"{commit}\n".encode() + diff)


def _kept_git_state(snapshot: code.Snapshot) -> tuple[str | None, bytes]:
    with suppress(OSError):
        commit, _, diff = (snapshot.path / _GIT_STATE).read_bytes().partition(b"\n")
        return commit.decode(errors="replace"), diff
    return None, b""

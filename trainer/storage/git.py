"""Asking git about the user's project. Without git or a repository, the answers are empty."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

_MAX_DIFF_BYTES = 8 * 2**20
# A diff that `git apply` takes, whatever the user's git settings are.
_APPLICABLE = "--binary --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/"
_SOURCE_SUFFIXES = ("py", "pyx", "c", "cc", "cpp", "cu", "cuh", "h", "hpp")


def state(folder: str, configs: Iterable[Path]) -> tuple[str | None, bytes]:
    """The commit, and the uncommitted changes to source files and `configs`.

    Any other file may be private, as a tracked `.env` is.
    """
    if not (commit := _git(folder, "rev-parse", "HEAD").decode().strip()):
        return None, b""
    top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    paths = [f":(top)*.{suffix}" for suffix in _SOURCE_SUFFIXES]
    paths += [f":(top,literal){p.relative_to(top)}" for p in configs if p.is_relative_to(top)]
    diff = _git(folder, "diff", *_APPLICABLE.split(), "HEAD", "--", *paths)
    return commit, diff[:_MAX_DIFF_BYTES]


def ignored(folder: Path) -> set[Path]:
    """The files and folders below `folder` that git ignores."""
    asked = "ls-files -z --others --ignored --exclude-standard --directory"
    return {folder / os.fsdecode(n) for n in _git(str(folder), *asked.split()).split(b"\0") if n}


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

"""The command that starts a new Python process for a job."""

import sys
from pathlib import Path

import anyrank

JOB_VARIABLE = "ANYRANK_JOB"
PACKAGE_PARENT = str(Path(anyrank.__file__).resolve().parents[1])


def child_command(call: str = "run_handed_job()") -> list[str]:
    """Works where anyrank is a bare checkout, too."""
    program = (
        f"import sys; sys.path[0] = {PACKAGE_PARENT!r}; import anyrank; del sys.path[0]; "
        f"from anyrank.trainer.cli import run_handed_job; {call}"
    )
    return [sys.executable, "-c", program]

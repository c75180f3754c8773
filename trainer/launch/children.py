"""Starting ranks as child processes, and seeing them to their end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anyrank

from ...general_util.distributed.lifeline import FAILED, INTERRUPTED, print_error
from ...general_util.distributed.processes import as_launcher, handling_stop_signals
from ...general_util.distributed.topology import Topology
from ..config.job import Job
from ..storage.record_writer import record_death
from ..storage.run_folder import is_claimed

JOB_VARIABLE = "ANYRANK_JOB"
PACKAGE_PARENT = str(Path(anyrank.__file__).resolve().parents[1])
# The ranks end each other. This is for one that dies before they have met.
GRACE_S = 15


def child_command() -> list[str]:
    """Works where anyrank is a bare checkout, too."""
    program = (
        f"import sys; sys.path[0] = {PACKAGE_PARENT!r}; import anyrank; del sys.path[0]; "
        "from anyrank.trainer.cli import run_handed_job; run_handed_job()"
    )
    return [sys.executable, "-c", program]


def run_children(job: Job, topologies: list[Topology]) -> int:
    shared = {**os.environ, **as_launcher(), JOB_VARIABLE: job.to_json()}
    children: list[subprocess.Popen[bytes]] = []
    signalled = []

    def forward(received: signal.Signals) -> None:
        signalled.append(received)
        for child in children:
            child.send_signal(received)

    with handling_stop_signals(forward):
        try:
            for topology in topologies:
                variables = {**shared, **topology.as_environment()}
                children.append(subprocess.Popen(child_command(), env=variables))
            statuses = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.wait()
    if (
        signalled
        and any(statuses)
        and all(status <= 0 or status == INTERRUPTED for status in statuses)
    ):
        return INTERRUPTED
    failures = [status for status in statuses if status > 0]
    if failures or not any(statuses):
        return failures[0] if failures else 0
    number = -next(status for status in statuses if status)
    message = f"the run was killed by {signal.Signals(number).name}, perhaps for lack of memory."
    print_error(message)
    if job.kind == "train" and not is_claimed(job.folder):
        record_death(job.folder, message, job.config if job.in_sweep else None)
    return FAILED


def _wait(children: list["subprocess.Popen[bytes]"]) -> list[int]:
    """The statuses in the order of ending. Children that long outlive a failure are left out."""
    statuses, running, deadline = list[int](), list(children), float("inf")
    while running and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            running[0].wait(0.2)
        for child in [child for child in running if child.poll() is not None]:
            running.remove(child)
            statuses.append(child.returncode)
            if child.returncode:
                deadline = min(deadline, time.monotonic() + GRACE_S)
    return statuses

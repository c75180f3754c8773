"""Starting a rank afresh in its own process, so that its launcher notices nothing."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from ...general_util.errors import UserError
from ..config.job import Job
from ..storage import code
from ..storage.run_folder import open_run
from .interpreter import JOB_VARIABLE, child_command


def replace_process(job: Job, variables: dict[str, str]) -> NoReturn:
    """Any thread may call this. The GPU's memory and the folder's lock go as at an exit."""
    if job.kind == "train" and not code.snapshot_in_use(job):
        with suppress(UserError):  # The code may have been edited since the job began.
            job = code.with_code_of(open_run(job.folder), job)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # Native libraries leave their sockets open across an exec.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.chdir(job.working_dir)
    os.execve(sys.executable, child_command(), variables | {JOB_VARIABLE: job.to_json()})

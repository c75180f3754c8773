"""Starting an allocation's tasks, from a batch script or an salloc shell."""

import os
import signal
import subprocess
import uuid
from contextlib import suppress

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.errors import UserError
from ..config.job import Job
from ..config.schema import DistSettings
from .children import GRACE_S, StopSignals, Subprocesses, Supervisor
from .ranks import child_command

# Killing at the first exit would race the others' report of it; they end by themselves.
STEP_OPTIONS = ("--export=ALL", f"--wait={GRACE_S}", "--kill-on-bad-exit=0")
# Given GPUs per task, srun binds each task to its own. NCCL needs to see its peers' GPUs too.
_DROPPED = ("SLURM_PTY", "SLURM_GPUS_PER_TASK")


def run_steps(jobs: list[Job]) -> list[int]:
    """Each job's exit status. Once one is interrupted, no other starts."""
    statuses, signals = [], StopSignals()
    with signals.listening():
        for job in jobs:
            step = _Step(job.settings.dist)
            statuses.append(Supervisor(job, step, [{}], signals, False).wait().report())
            if statuses[-1] == INTERRUPTED:
                break
    return statuses + [INTERRUPTED] * (len(jobs) - len(statuses))


class _Step(Subprocesses):
    """One srun, which stands for all of a job's tasks."""

    def __init__(self, dist: DistSettings) -> None:
        super().__init__()
        self._name, self._is_signalled = f"anyrank-{uuid.uuid4().hex[:8]}", False
        self._command = ["srun", f"--job-name={self._name}", *_step_options(dist), *child_command()]

    def start(self, variables: list[dict[str, str]]) -> None:
        env = {k: v for k, v in (os.environ | variables[0]).items() if not k.startswith(_DROPPED)}
        try:
            srun = subprocess.Popen(
                self._command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
            )
        except FileNotFoundError as error:
            raise UserError(
                "this is a SLURM allocation, but there is no srun to start its tasks.\n"
                "Start them from outside: srun python train.py …"
            ) from error
        self._running.append(srun)

    def send_signal(self, number: int) -> None:
        """Given TERM or INT itself, srun would kill the tasks before they could save."""
        if not self._running:
            return
        self._is_signalled = True
        with suppress(slurm.SlurmError):
            listing = ("--noheader", "--steps", "--format=%i %j", "--jobs")
            for row in slurm.command("squeue", *listing, os.environ["SLURM_JOB_ID"]).splitlines():
                if row.endswith(self._name):
                    name = signal.Signals(number).name.removeprefix("SIG")
                    slurm.command("scancel", f"--signal={name}", row.split()[0])
                    return
        super().send_signal(number)

    def next_status(self, timeout_s: float) -> int | None:
        if not (status := super().next_status(timeout_s)):
            return status
        return INTERRUPTED if self._is_signalled else status if 0 < status < 128 else FAILED


def _step_options(dist: DistSettings) -> list[str]:
    """The allocation's own tasks, unless the config asks for a part of it."""
    options, env = [*STEP_OPTIONS, "--unbuffered"], os.environ
    if dist.nnodes or dist.nproc:
        allocated_nodes = int(env.get("SLURM_JOB_NUM_NODES", "1"))
        per_node = max(int(env.get("SLURM_NTASKS") or 0) // allocated_nodes, 1)
        # Where the allocation has too few tasks, one task per node starts the ranks itself.
        if dist.nproc:
            per_node = dist.nproc if dist.nproc <= per_node else 1
        nodes = dist.nnodes or allocated_nodes
        options += [f"--nodes={nodes}", f"--ntasks={nodes * per_node}"]
        options.append(f"--ntasks-per-node={per_node}")
    if cpus := env.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # SLURM 22.05 and 23.02 do not pass it on.
    if "SLURM_PTY_PORT" in env:
        options.append("--overlap")  # The shell's own step holds the resources.
    return options

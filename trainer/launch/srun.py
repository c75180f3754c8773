"""Starting an allocation's tasks, from a batch script or an salloc shell."""

import os
import signal
import subprocess
import uuid
from contextlib import suppress

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import as_launcher, handling_stop_signals
from ...general_util.distributed.topology import Environment
from ...general_util.errors import UserError
from ..config.job import Job
from ..config.schema import DistSettings
from .children import GRACE_S
from .ranks import JOB_VARIABLE, child_command

# Killing at the first exit would race the others' report of it; they end by themselves.
STEP_OPTIONS = ("--export=ALL", f"--wait={GRACE_S}", "--kill-on-bad-exit=0")
# Given GPUs per task, srun binds each task to its own. NCCL needs to see its peers' GPUs too.
_DROPPED = ("SLURM_PTY", "SLURM_GPUS_PER_TASK")


def step_options(dist: DistSettings, env: Environment) -> list[str]:
    """The allocation's own tasks, unless the config asks for a part of it."""
    options = [*STEP_OPTIONS, "--unbuffered"]
    if dist.nnodes or dist.nproc:
        nodes = dist.nnodes or int(env.get("SLURM_JOB_NUM_NODES", "1"))
        allocated = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES", "1"))
        per_node = max(allocated // int(env.get("SLURM_JOB_NUM_NODES", "1")), 1)
        # Where the allocation has too few tasks, one task per node starts the ranks itself.
        per_node = (dist.nproc or per_node) if (dist.nproc or 0) <= per_node else 1
        options += [f"--nodes={nodes}", f"--ntasks={nodes * per_node}"]
        options.append(f"--ntasks-per-node={per_node}")
    if cpus := env.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # SLURM 22.05 and 23.02 do not pass it on.
    if "SLURM_PTY_PORT" in env:
        options.append("--overlap")  # The shell's own step holds the resources.
    return options


def run_steps(jobs: list[Job]) -> list[int]:
    statuses: list[int] = []
    for job in jobs:
        statuses.append(INTERRUPTED if INTERRUPTED in statuses else _run_step(job))
    return statuses


def _run_step(job: Job) -> int:
    name = f"anyrank-{uuid.uuid4().hex[:8]}"
    command = ["srun", f"--job-name={name}", *step_options(job.settings.dist, os.environ)]
    variables = {**os.environ, **as_launcher(), JOB_VARIABLE: job.to_json()}
    variables = {key: value for key, value in variables.items() if not key.startswith(_DROPPED)}
    signalled = []

    def forward(received: signal.Signals) -> None:
        # Given TERM or INT itself, srun would kill the tasks before they could save.
        signalled.append(received)
        with suppress(slurm.SlurmError):
            listing = ("--noheader", "--steps", "--format=%i %j", "--jobs")
            steps = slurm.command("squeue", *listing, os.environ["SLURM_JOB_ID"]).splitlines()
            for step in (row.split()[0] for row in steps if row.endswith(name)):
                slurm.command("scancel", f"--signal={received.name.removeprefix('SIG')}", step)
                return
        srun.send_signal(received)

    try:
        srun = subprocess.Popen(
            [*command, *child_command()],
            env=variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise UserError(
            "this is a SLURM allocation, but there is no srun to start its tasks.\n"
            "Start them from outside: srun python train.py …"
        ) from error
    with handling_stop_signals(forward):
        status = srun.wait()
    if status and signalled:
        return INTERRUPTED
    return status if 0 <= status < 128 else FAILED

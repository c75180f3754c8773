"""Submitting jobs from a login node through submitit."""

import math
import os
import shlex
import tempfile
import uuid
from pathlib import Path
from typing import Any

import submitit

from ....general_util.distributed import slurm
from ....general_util.errors import UserError, suggestion
from ....general_util.files import write_text
from ....general_util.logger import get_child_logger
from ...config.job import Job
from ...config.schema import Node
from ...storage.record_writer import make_folder
from ..interpreter import child_command
from ..ranks import check_ranks
from ..srun import STEP_OPTIONS
from .follow import Submitted, follow

log = get_child_logger("slurm")
_OWN_OPTIONS = {
    "nodes": "dist.nnodes",
    "ntasks": "dist.nproc",
    "ntasks_per_node": "dist.nproc",
    "cpus_per_task": "dist.cpus",
    "gpus_per_node": "dist.gpus",
    "mem": "dist.memory",
    "partition": "dist.partition",
    "account": "dist.account",
    "time": "dist.time",
    "output": "run_dir",
    "error": "run_dir",
    "array": "-m",
}


def request_for(job: Job, partitions: dict[str, bool]) -> Node:
    """submitit's parameters. `partitions` says which have GPUs."""
    dist = job.settings.dist
    extra = {str(key).lstrip("-").replace("-", "_"): v for key, v in (dist.sbatch or {}).items()}
    for key in extra.keys() & _OWN_OPTIONS.keys():
        raise UserError(f"dist.sbatch sets {key}, which anyrank sets.\nUse {_OWN_OPTIONS[key]}.")
    tasks, gpus = dist.nproc or 1, dist.gpus
    if gpus is None and not any(key.startswith(("gres", "gpus")) for key in extra):
        has_gpus = _has_gpus(dist.partition, partitions) and job.settings.trainer.device != "cpu"
        gpus = tasks * has_gpus
    # A lone task starts a rank for each of its GPUs, so then the count is not known yet.
    if dist.nproc or gpus in (0, 1):
        check_ranks(job.settings, tasks * (dist.nnodes or 1))
    request = {
        "job_name": job.title,
        "nodes": dist.nnodes or 1,
        "ntasks_per_node": tasks,
        "gpus_per_node": gpus or None,
        "cpus_per_task": dist.cpus,
        "mem": dist.memory,
        "partition": dist.partition,
        "account": dist.account,
        "time": math.ceil((slurm.parse_duration(dist.time) or 0) / 60),
        "setup": dist.setup,
        "stderr_to_stdout": True,
        # The run watches the clock itself; SLURM's warning can come a minute early.
        "signal_delay_s": 0,
        "srun_args": [*STEP_OPTIONS, *([f"--cpus-per-task={dist.cpus}"] if dist.cpus else [])],
        "additional_parameters": ({} if "no_requeue" in extra else {"requeue": True}) | extra,
    }
    return {key: value for key, value in request.items() if value is not None}


def _has_gpus(asked: str | None, partitions: dict[str, bool]) -> bool:
    if asked is None:
        return any(gpus for name, gpus in partitions.items() if name.endswith("*"))
    by_name = {name.rstrip("*"): gpus for name, gpus in partitions.items()}
    for name in asked.split(","):
        if by_name and name not in by_name:
            raise UserError(f"the cluster has no partition {name}.\n{suggestion(name, by_name)}")
    return all(by_name.get(name) for name in asked.split(","))


def _executor(folder: Path, request: Node) -> Any:
    class Executor(submitit.SlurmExecutor):
        @classmethod
        def affinity(cls) -> int:
            return 2  # A dry run needs no SLURM.

    executor = Executor(folder)
    executor.update_parameters(**request)
    return executor


def _describe(request: Node) -> str:
    gpus = request.get("gpus_per_node", 0)
    words = [f"{request['nodes']} node(s)", f"{request['ntasks_per_node']} task(s) per node"]
    words += [f"{gpus} GPU(s) per node", f"{request['time']} minutes"]
    named = {"cpus_per_task": "CPUs per task", "mem": "memory", "partition": "partition"}
    words += [f"{label} {request[key]}" for key, label in named.items() if key in request]
    options = {"account": request.get("account"), **request["additional_parameters"]}
    words += [f"{key} {value}" for key, value in options.items() if value and key != "requeue"]
    return ", ".join(words)


def print_script(job: Job) -> int:
    request = request_for(job, slurm.list_partitions() or {})
    with tempfile.TemporaryDirectory() as scratch:
        executor = _executor(Path(scratch), request)
        script = executor._make_submission_file_text(executor._submitit_command_str, "")
        print(script.replace(str(executor.folder), str(job.folder / "slurm")))
    log.info(f"# Not submitted. The tasks would run: {shlex.join(job.command)}")
    return 0


def submit_and_follow(jobs: list[Job], partitions: dict[str, bool]) -> list[int]:
    requests = [request_for(job, partitions) for job in jobs]
    submitted: list[Submitted] = []
    try:
        for job, request in zip(jobs, requests, strict=True):
            submitted.append(_submit(job, request))
    except UserError as error:
        if not submitted:
            raise
        raise UserError(
            f"{error}\nThe {len(submitted)} job(s) before it stay queued, and the same command "
            f"with the same run_dir submits the rest. Cancel with: {_scancel(submitted)}"
        ) from error
    if not all(job.settings.dist.wait for job in jobs):
        log.info(f"Watch with: squeue --me. Cancel with: {_scancel(submitted)}")
        return [0] * len(jobs)
    return follow(submitted)


def _scancel(submitted: list[Submitted]) -> str:
    return " ".join(["scancel", *(entry.id for entry in submitted)])


def _submit(job: Job, request: Node) -> Submitted:
    folder = job.folder / "slurm"
    make_folder(folder)
    for script in folder.glob("*_submission.sh") if job.kind == "train" else ():
        earlier = script.name.removesuffix("_submission.sh")
        if (state := slurm.job_state(earlier)) and not state.has_ended:
            log.info(f"Job {earlier} is already {state.state.lower()} for {job.folder}")
            return Submitted(earlier, job, folder)
    job_file = folder / f"job-{uuid.uuid4().hex[:8]}.json"
    write_text(job_file, job.to_json())
    command = [*child_command(), str(job_file)]
    try:
        # Each task replaces submitit's process, whose signal handlers would exit without saving.
        queued = _executor(folder, request).submit(os.execv, command[0], command)
    except submitit.core.utils.FailedJobError as error:
        reason = "\n".join(line for line in str(error).splitlines() if line.strip())
        raise UserError(
            f"SLURM refused the job ({_describe(request)}):\n{reason}\nChange the dist settings."
        ) from error
    log.info(f"Submitted job {queued.job_id}: {_describe(request)}. Its log is in {folder}")
    return Submitted(queued.job_id, job, folder)

"""Submitting jobs from a login node through submitit."""

import os
import re
import shlex
import sys
import uuid
from contextlib import suppress

import submitit

from ....general_util.distributed import slurm
from ....general_util.distributed.processes import environment
from ....general_util.errors import UserError
from ....general_util.files import write_text
from ....general_util.logger import get_child_logger
from ...attempts.rungs import has_arrived
from ...config.job import Job
from ...config.schema import Node
from ...storage.provenance import frozen
from ...storage.queued import remove_queued
from ...storage.record_writer import make_folder, record_queued
from ...storage.run_folder import open_run
from ..interpreter import child_command
from .follow import Submitted, cancel_command, follow
from .request import clusters_of, describe, request_for
from .secrets import sbatch_environment

log = get_child_logger("slurm")


class _Executor(submitit.SlurmExecutor):
    cluster: str | None = None
    """The cluster that took the job, if sbatch named one."""

    def __init__(self, job: Job, request: Node) -> None:
        super().__init__(job.folder / "slurm")
        self.update_parameters(**request)

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run needs no SLURM.

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        named = re.search(r"job \d+ on cluster (\S+)", os.fsdecode(string))
        self.cluster = named[1] if named else None
        return super()._get_job_id_from_submission_command(string)


def print_script(job: Job) -> int:
    """Standard output gets the script and nothing else."""
    request = request_for(job, slurm.list_partitions(clusters_of(job)) or {})
    print(_Executor(job, request).script(), end="", flush=True)
    command = " ".join(shlex.join(job.command).splitlines())
    print(f"# Not submitted. The tasks would run: {command}", file=sys.stderr)
    return 0


def submit_and_follow(jobs: list[Job], partitions: dict[str, slurm.Partition]) -> list[int]:
    by_cluster = {
        cluster: slurm.list_partitions(cluster) or {} if cluster else partitions
        for cluster in set(map(clusters_of, jobs))
    }
    requests = [request_for(job, by_cluster[clusters_of(job)]) for job in jobs]
    submitted: list[Submitted] = []
    adopted: list[int] = []
    try:
        for job, request in zip(jobs, requests, strict=True):
            if earlier := _still_queued(job):
                adopted.append(len(submitted))
            submitted.append(entry := earlier or _submit(job, request))
            if job.kind == "train" and _has_begun(entry):
                remove_queued(job.folder)
            elif job.kind == "train":
                record_queued(job.folder, job.config, entry.id, entry.cluster)
    except UserError as error:
        if not submitted:
            raise
        raise UserError(
            f"{error}\nThe {len(submitted)} job(s) before it stay queued, and the same command "
            f"with the same run_dir submits the rest. Cancel with: {cancel_command(submitted)}"
        ) from error
    if not all(job.settings.dist.wait for job in jobs):
        clusters = ",".join(sorted({entry.cluster for entry in submitted if entry.cluster}))
        log.info(f"Watch with: {shlex.join(['squeue', '--me', *slurm.on_cluster(clusters)])}")
        log.info(f"Cancel with: {cancel_command(submitted)}")
        return [0] * len(jobs)
    statuses = follow(submitted)
    # An earlier command may have submitted the run only as far as a rung.
    if short := [index for index in adopted if not statuses[index] and _has_paused(jobs[index])]:
        again = submit_and_follow([jobs[index] for index in short], partitions)
        for index, status in zip(short, again, strict=True):
            statuses[index] = status
    return statuses


def _has_begun(entry: Submitted) -> bool:
    with suppress(UserError, IndexError):
        return open_run(entry.job.folder).stored.attempts[-1].get("slurm_job") == entry.id
    return False


def _has_paused(job: Job) -> bool:
    with suppress(UserError):
        return not has_arrived(open_run(job.folder).stored, job)
    return False


def _still_queued(job: Job) -> Submitted | None:
    folder = job.folder / "slurm"
    for script in folder.glob("*_submission.sh") if job.kind == "train" else ():
        earlier = script.name.removesuffix("_submission.sh")
        note = folder / f"{earlier}_cluster.txt"
        cluster = note.read_text(encoding="utf-8") if note.exists() else None
        if (state := slurm.job_state(earlier, cluster)) and not state.has_ended:
            log.info(f"Job {earlier} is already {state.state.lower()} for {job.folder}")
            return Submitted(earlier, job, folder, cluster)
    return None


def _submit(job: Job, request: Node) -> Submitted:
    executor = _Executor(job, request)
    folder = executor.folder
    make_folder(folder)
    job_file = folder / f"job-{uuid.uuid4().hex[:8]}.json"
    # A run may wait in the queue, or return to it, while its code is being edited.
    write_text(job_file, (frozen(job) if job.kind == "train" else job).to_json(for_file=True))
    command = [*child_command(), str(job_file)]
    try:
        # Each task replaces submitit's process, whose signal handlers would exit without saving.
        with environment(sbatch_environment(job)):
            queued = executor.submit(os.execv, command[0], command)
    except submitit.core.utils.FailedJobError as error:
        reason = "\n".join(line for line in str(error).splitlines() if line.strip())
        raise UserError(
            f"SLURM refused the job ({describe(request)}):\n{reason}\nChange the dist settings."
        ) from error
    if executor.cluster:
        write_text(folder / f"{queued.job_id}_cluster.txt", executor.cluster)
    log.info(f"Submitted job {queued.job_id}: {describe(request)}. Its log is in {folder}")
    return Submitted(queued.job_id, job, folder, executor.cluster)

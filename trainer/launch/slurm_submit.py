"""Submitting jobs from a login node through submitit."""

import os
import re
import shlex
import sys
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import submitit

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import environment, handling_stop_signals
from ...general_util.errors import UserError, print_error
from ...general_util.files import write_text
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.schema import Node
from ..runs.code import frozen
from ..runs.record_writer import record_death
from ..runs.resuming import has_reached_target
from ..runs.run_folder import RECORD, is_claimed, make_folder, record_queued, remove_queued
from ..runs.stored_run import open_run
from .ranks import child_command
from .slurm_request import clusters_of, describe, request_for, sbatch_environment

# Following submitted jobs: their state, their logs and their results.
#
# submitit's own waiting needs accounting; without it, it waits for ever on a job that was killed.


_LONGEST_SILENCE_S = 600


@dataclass
class Submitted:
    id: str
    job: Job
    log_folder: Path
    cluster: str | None = None
    """None is the login node's own."""
    shown_state: str = ""
    shown_bytes: dict[Path, int] = field(default_factory=dict)
    status: int | None = None

    def show_log(self, labelled: bool) -> None:
        prefix = f"[{self.id}] " if labelled else ""
        for path in sorted(self.log_folder.glob(f"{self.id}_*_log.out")):
            with path.open("rb") as file:
                file.seek(self.shown_bytes.get(path, 0))
                new = file.read()
            new = new[: new.rfind(b"\n") + 1]
            self.shown_bytes[path] = self.shown_bytes.get(path, 0) + len(new)
            for line in new.decode(errors="replace").splitlines():
                if not line.startswith("submitit INFO"):
                    print(prefix + line, flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cancel_command(submitted: list[Submitted]) -> str:
    return "; ".join(
        shlex.join(["scancel", *slurm.on_cluster(cluster), *(entry.id for entry in entries)])
        for cluster, entries in _by_cluster(submitted).items()
    )


def _by_cluster(submitted: list[Submitted]) -> dict[str | None, list[Submitted]]:
    groups = defaultdict(list)
    for entry in submitted:
        groups[entry.cluster].append(entry)
    return groups


def follow(submitted: list[Submitted]) -> list[int]:
    """Each job's exit status. A signal ends the following, and leaves the jobs running."""
    started = answered = ask_at = time.monotonic()
    signalled: list[object] = []
    labelled = len(submitted) > 1
    with handling_stop_signals(signalled.append):
        while (waiting := [entry for entry in submitted if entry.status is None]) and not signalled:
            if time.monotonic() < ask_at:
                # Logs are files, so they can be read far more often than the controller is asked.
                running = [entry for entry in waiting if "PENDING" not in entry.shown_state]
                for entry in running:
                    entry.show_log(labelled)
                until = min(ask_at, time.monotonic() + max(len(running) / 20, 0.5))
                while time.monotonic() < until and not signalled:
                    time.sleep(0.1)
                continue
            try:
                for cluster, entries in _by_cluster(waiting).items():
                    listed = slurm.list_jobs(cluster)
                    for entry in entries:
                        _update(entry, listed.get(entry.id), labelled)
                answered = time.monotonic()
            except slurm.SlurmError as error:
                if time.monotonic() - answered > _LONGEST_SILENCE_S:
                    print_error(str(error))
                    break
            ask_at = time.monotonic() + slurm.poll_interval(time.monotonic() - started)
    if waiting:
        ids = " ".join(entry.id for entry in waiting)
        _say(f"Stopped following; these jobs go on: {ids}. Cancel with: {cancel_command(waiting)}")
        raise SystemExit(INTERRUPTED)
    return [entry.status or 0 for entry in submitted]


def _update(entry: Submitted, listed: tuple[str, str] | None, labelled: bool) -> None:
    name, reason = listed or (None, "")
    state = None
    # Only scontrol gives an exit status in one form across versions, or a colleague's job.
    if name is None or (slurm.has_ended(name) and name != "COMPLETED"):
        state = slurm.job_state(entry.id, entry.cluster)
        name, reason = (state.state, state.reason) if state else (None, "")
    if name != "PENDING" or "PENDING" not in entry.shown_state:
        entry.show_log(labelled)
    shown = f"{name} ({reason})" if name == "PENDING" else name or "no longer known to SLURM"
    if shown != entry.shown_state and name != "COMPLETING":
        _say(f"Job {entry.id}: {shown.removesuffix(' (None)')}")
        entry.shown_state = shown
    if name is None or slurm.has_ended(name):
        entry.status = 0 if name == "COMPLETED" else _status_of(entry, state)
        if entry.job.kind == "train":
            remove_queued(entry.job.folder)


def _status_of(entry: Submitted, state: slurm.JobState | None) -> int:
    job = entry.job
    if job.kind == "train" and not is_claimed(job.folder):
        ending = f"SLURM job {entry.id} ended as {state.state if state else 'unknown'}."
        record_death(job.folder, ending, job.config if job.in_sweep else None)
        with suppress(UserError):
            record = open_run(job.folder).stored
            if state is None and has_reached_target(job):
                return 0
            # A paused run keeps its status through an attempt that fails before its first step.
            has_failed = state and state.state == "FAILED" and state.exit_status != INTERRUPTED
            if record.status == "interrupted" and not (has_failed and record.is_paused):
                return INTERRUPTED
    return state.exit_status if state and 0 < state.exit_status < 128 else FAILED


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
    return (job.folder / RECORD).exists() and not has_reached_target(job)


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

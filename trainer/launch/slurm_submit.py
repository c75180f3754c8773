"""Having SLURM run jobs: as steps of this allocation, or submitted and then followed.

submitit's own waiting needs accounting; without it, it waits for ever on a job that was killed.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import submitit

from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import StopSignals, as_launcher, environment
from ...general_util.errors import UserError, print_error
from ...general_util.files import write_text
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..runs.code import frozen
from ..runs.resuming import has_reached_target
from ..runs.run_folder import is_claimed, make_folder, record_queued, remove_queued
from ..runs.stored_run import find_run
from .children import OutputFile, Result
from .ranks import JOB_VARIABLE, child_command
from .slurm_request import describe, request_for, sbatch_environment, step_options

log = get_child_logger("slurm")
_LONGEST_SILENCE_S = 600
# Given GPUs per task, srun binds each task to its own. NCCL needs to see its peers' GPUs too.
_KEPT_FROM_SRUN = ("SLURM_PTY", "SLURM_GPUS_PER_TASK")


def run_step(job: Job) -> int:
    """Start the allocation's tasks with srun, from a batch script or an salloc shell."""
    name, signals, passed_on = f"anyrank-{uuid.uuid4().hex[:8]}", StopSignals(), 0
    command = ["srun", f"--job-name={name}", *step_options(job.settings.dist), *child_command()]
    env = {key: value for key, value in os.environ.items() if not key.startswith(_KEPT_FROM_SRUN)}
    env |= {**as_launcher(), JOB_VARIABLE: job.to_json()}
    with signals.listening():
        try:
            srun = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
            )
        except FileNotFoundError as error:
            raise UserError(
                "this is a SLURM allocation, but there is no srun to start its tasks.\n"
                "Start them from outside: srun python train.py …"
            ) from error
        while (status := srun.poll()) is None:
            for received in signals[passed_on:]:
                _signal_step(srun, name, received)
                passed_on += 1
            time.sleep(0.05)
    if status and signals:
        return INTERRUPTED
    return status if 0 <= status < 128 else FAILED


def _signal_step(srun: "subprocess.Popen[bytes]", name: str, received: signal.Signals) -> None:
    """Given TERM or INT itself, srun would kill the tasks before they could save."""
    with suppress(slurm.SlurmError):
        listing = ("--noheader", "--steps", "--format=%i %j", "--jobs", os.environ["SLURM_JOB_ID"])
        if step := re.search(rf"(\S+) {name}$", slurm.command("squeue", *listing), re.MULTILINE):
            slurm.command("scancel", f"--signal={received.name.removeprefix('SIG')}", step[1])
            return
    srun.send_signal(received)


class _Executor(submitit.SlurmExecutor):
    cluster: str | None = None
    """The cluster that took the job, if sbatch named one."""

    def __init__(self, job: Job) -> None:
        self.request = request_for(job)
        super().__init__(job.folder / "slurm")
        self.update_parameters(**self.request)

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run needs no SLURM.

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        named = re.search(r"job \d+ on cluster (\S+)", os.fsdecode(string))
        self.cluster = named[1] if named else None
        return super()._get_job_id_from_submission_command(string)


@dataclass
class _Submission:
    id: str
    job: Job
    cluster: str | None = None
    """None is the login node's own."""
    is_from_earlier_command: bool = False
    shown_state: str = ""
    logs: dict[Path, OutputFile] = field(default_factory=dict)
    status: int | None = None

    def show_log(self, prefix: str) -> None:
        for path in sorted(self.job.folder.glob(f"slurm/{self.id}_*_log.out")):
            for line in self.logs.setdefault(path, OutputFile(path)).new_lines():
                print(prefix.format(self.id) + line, flush=True)

    def update(self, listed: tuple[str, str] | None, prefix: str) -> None:
        """`listed` is the state and its reason, if squeue lists the job."""
        name, reason = listed or (None, "")
        state = None
        # Only scontrol gives an exit status in one form across versions, or a colleague's job.
        if name is None or (slurm.has_ended(name) and name != "COMPLETED"):
            state = slurm.job_state(self.id, self.cluster)
            name, reason = (state.state, state.reason) if state else (None, "")
        if name != "PENDING" or "PENDING" not in self.shown_state:
            self.show_log(prefix)
        shown = f"{name} ({reason})" if name == "PENDING" else name or "no longer known to SLURM"
        if shown != self.shown_state and name != "COMPLETING":
            print(f"Job {self.id}: {shown.removesuffix(' (None)')}", file=sys.stderr, flush=True)
            self.shown_state = shown
        if name is None or slurm.has_ended(name):
            self.status = 0 if name == "COMPLETED" else self._status_after(state)
            if self.job.kind == "train":
                remove_queued(self.job.folder)

    def _status_after(self, state: slurm.JobState | None) -> int:
        """For a job that SLURM does not list as completed."""
        job, ending = self.job, state.state if state else "unknown"
        status = state.exit_status if state and 0 < state.exit_status < 128 else FAILED
        result = Result.of_death(job, f"SLURM job {self.id} ended as {ending}.", status)
        if job.kind == "train" and not is_claimed(job.folder) and (run := find_run(job.folder)):
            if state is None and has_reached_target(job):
                return 0
            # A paused run keeps its status through an attempt that fails before its first step.
            has_failed = ending == "FAILED" and status != INTERRUPTED
            if run.status == "interrupted" and not (has_failed and run.stored.is_paused):
                return INTERRUPTED
        return result.status


def print_script(job: Job) -> int:
    """Standard output gets the script and nothing else."""
    print(_Executor(job).script(), end="", flush=True)
    command = " ".join(shlex.join(job.command).splitlines())
    print(f"# Not submitted. The tasks would run: {command}", file=sys.stderr)
    return 0


def submit_and_follow(jobs: list[Job]) -> list[int]:
    """Each job's exit status."""
    executors = list(map(_Executor, jobs))  # Every request is checked before the first is made.
    submitted: list[_Submission] = []
    try:
        for job, executor in zip(jobs, executors, strict=True):
            submitted.append(entry := _still_queued(job) or _submit(job, executor))
            if job.kind == "train":
                _mark_as_queued(entry)
    except UserError as error:
        if not submitted:
            raise
        raise UserError(
            f"{error}\nThe {len(submitted)} job(s) before it stay queued, and the same command "
            f"with the same run_dir submits the rest. Cancel with: {_cancel_command(submitted)}"
        ) from error
    if not all(job.settings.dist.wait for job in jobs):
        clusters = ",".join(sorted({entry.cluster for entry in submitted if entry.cluster}))
        log.info(f"Watch with: {shlex.join(['squeue', '--me', *slurm.on_cluster(clusters)])}")
        log.info(f"Cancel with: {_cancel_command(submitted)}")
        return [0] * len(jobs)
    _follow(submitted)
    # An earlier command may have submitted the run only as far as a rung.
    earlier = [entry for entry in submitted if entry.is_from_earlier_command and not entry.status]
    paused = [e for e in earlier if find_run(e.job.folder) and not has_reached_target(e.job)]
    if paused:
        for entry, status in zip(paused, submit_and_follow([e.job for e in paused]), strict=True):
            entry.status = status
    return [entry.status or 0 for entry in submitted]


def _mark_as_queued(entry: _Submission) -> None:
    """Unless the job has begun already."""
    job, run = entry.job, find_run(entry.job.folder)
    if run and run.attempt().get("slurm_job") == entry.id:
        remove_queued(job.folder)
    else:
        record_queued(job.folder, job.config, entry.id, entry.cluster)


def _still_queued(job: Job) -> _Submission | None:
    folder = job.folder / "slurm"
    for script in folder.glob("*_submission.sh") if job.kind == "train" else ():
        earlier = script.name.removesuffix("_submission.sh")
        note = folder / f"{earlier}_cluster.txt"
        cluster = note.read_text(encoding="utf-8") if note.exists() else None
        if (state := slurm.job_state(earlier, cluster)) and not slurm.has_ended(state.state):
            log.info(f"Job {earlier} is already {state.state.lower()} for {job.folder}")
            return _Submission(earlier, job, cluster, is_from_earlier_command=True)
    return None


def _submit(job: Job, executor: _Executor) -> _Submission:
    folder, request = executor.folder, describe(executor.request)
    make_folder(folder)
    job_file = folder / f"job-{uuid.uuid4().hex[:8]}.json"
    # A run may wait in the queue, or return to it, while its code is being edited.
    write_text(job_file, (frozen(job) if job.kind == "train" else job).to_json(for_file=True))
    command = [*child_command(), str(job_file)]
    try:
        # Each task replaces submitit's process, whose signal handlers would exit without saving.
        with environment({"SUBMITIT_LOG_LEVEL": "WARNING", **sbatch_environment(job)}):
            queued = executor.submit(os.execv, command[0], command)
    except submitit.core.utils.FailedJobError as error:
        reason = "\n".join(line for line in str(error).splitlines() if line.strip())
        raise UserError(
            f"SLURM refused the job ({request}):\n{reason}\nChange the dist settings."
        ) from error
    if executor.cluster:
        write_text(folder / f"{queued.job_id}_cluster.txt", executor.cluster)
    log.info(f"Submitted job {queued.job_id}: {request}. Its log is in {folder}")
    return _Submission(queued.job_id, job, executor.cluster)


def _follow(submitted: list[_Submission]) -> None:
    """Until each has a status. A signal ends the following, and leaves the jobs running."""
    started = answered = ask_at = read_at = time.monotonic()
    signals, prefix = StopSignals(), "[{}] " if len(submitted) > 1 else ""
    with signals.listening():
        while (waiting := [entry for entry in submitted if entry.status is None]) and not signals:
            if time.monotonic() >= ask_at:
                try:
                    for cluster, entries in _by_cluster(waiting).items():
                        listed = slurm.list_jobs(cluster)
                        for entry in entries:
                            entry.update(listed.get(entry.id), prefix)
                    answered = time.monotonic()
                except slurm.SlurmError as error:
                    if time.monotonic() - answered > _LONGEST_SILENCE_S:
                        print_error(str(error))
                        break
                ask_at = time.monotonic() + slurm.poll_interval(time.monotonic() - started)
            # Logs are files, so they can be read far more often than the controller is asked.
            elif time.monotonic() >= read_at:
                running = [entry for entry in waiting if "PENDING" not in entry.shown_state]
                for entry in running:
                    entry.show_log(prefix)
                read_at = time.monotonic() + max(len(running) / 20, 0.5)
            else:
                time.sleep(0.1)
    if waiting:
        ids, cancel = " ".join(entry.id for entry in waiting), _cancel_command(waiting)
        print(f"Stopped following; these jobs go on: {ids}. Cancel with: {cancel}", file=sys.stderr)
        raise SystemExit(INTERRUPTED)


def _cancel_command(submitted: list[_Submission]) -> str:
    return "; ".join(
        shlex.join(["scancel", *slurm.on_cluster(cluster), *(entry.id for entry in entries)])
        for cluster, entries in _by_cluster(submitted).items()
    )


def _by_cluster(submitted: list[_Submission]) -> dict[str | None, list[_Submission]]:
    clusters = dict.fromkeys(entry.cluster for entry in submitted)
    return {name: [entry for entry in submitted if entry.cluster == name] for name in clusters}

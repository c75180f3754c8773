"""What a job asks SLURM for, and running it: as a step of this allocation, or through the queue.

submitit's own waiting needs accounting; without it, it waits for ever on a job that was killed.
"""

import math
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

from ...general_util import UserError, log, print_error, suggestion, write_text
from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED
from ...general_util.distributed.processes import StopSignals, as_launcher, environment
from ..config import DistSettings, Job, Node, flatten, is_within
from ..config.identity import differences, identity
from ..config.secrets import MARK, for_shell, marks_in, revealed
from ..runs import code, find_run, resuming
from ..runs.run_folder import is_claimed, make_folder, record_queued, remove_queued
from .fork_server import GRACE_S, OutputFile, Result
from .ranks import JOB_VARIABLE, check_ranks, child_command

_LONGEST_SILENCE_S = 600
# Given GPUs per task, srun binds each task to its own. NCCL needs to see its peers' GPUs too.
_KEPT_FROM_SRUN = ("SLURM_PTY", "SLURM_GPUS_PER_TASK")
# Killing at the first exit would race the others' report of it; they end by themselves.
_STEP_OPTIONS = ("--export=ALL", f"--wait={GRACE_S}", "--kill-on-bad-exit=0")
_MAY_GO_UNUSED = ("vars", "data.mirror", "engine")
_EXPORTED = re.compile(rf"(\w+)=({MARK.pattern})")
_SET_BY_ANYRANK = {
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
# Beside a GPU, the loop, autograd, NCCL's proxy and the pinning of batches each have a thread.
_DEFAULT_THREADS = 4
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")
# In the name of a log file, SLURM replaces these, and a backslash turns its replacing off.
_FILE_PATTERN = re.compile(r"\\|%\d*[%A-Za-z]")


def request_for(job: Job) -> Node:
    dist, extra = job.settings.dist, _checked_options(job)
    for key, variable in marks_in(job.config):  # Refuse a missing secret before the queue's wait.
        is_needed = job.kind == "train" and not is_within(key, *_MAY_GO_UNUSED)
        if is_needed or is_within(key, "model", "dist"):
            revealed(f"<secret ${variable}>", key, job.variables)
    # sbatch takes the option in the singular too.
    usable = _usable_partitions(dist.partition, extra.get("clusters") or extra.get("cluster"))
    tasks, gpus = dist.nproc or 1, dist.gpus
    # Bound to its own GPU, a task cannot see its peers', which NCCL needs under cgroups.
    if gpus is None and str(extra.get("gpus_per_task")).isdigit():
        gpus = tasks * int(extra.pop("gpus_per_task"))
    elif gpus is None and not any(key.startswith(("gres", "gpus")) for key in extra):
        has_gpus = bool(usable) and all(partition.has_gpus for partition in usable)
        gpus = tasks * (has_gpus and job.settings.trainer.device != "cpu")
    # A lone task starts a rank for each of its GPUs, so then the count is not known yet.
    if dist.nproc or gpus in (0, 1):
        check_ranks(job.settings, tasks * (dist.nnodes or 1))
    cpus = dist.cpus
    if not cpus and not extra.keys() & {"cpus_per_gpu", "exclusive"}:
        # One for each thread and loader worker, as far as the node has them. SLURM's default is 1.
        threads = job.settings.trainer.threads or _DEFAULT_THREADS
        cpus = (1 if dist.nproc else gpus or 1) * (threads + job.settings.data.num_workers)
        if largest := max((partition.cpus for partition in usable), default=0):
            cpus = max(min(cpus, largest // tasks), 1)
    if (dist.sbatch or {}).get("requeue") is False:
        extra["no_requeue"] = True
    if "export" in extra:
        extra["export"] = _export_option(job, extra["export"])
    # sbatch takes a backslash as an escape, even inside quotes.
    extra = {k: v if v is True else str(v).replace("\\", "\\\\") for k, v in extra.items()}
    setup = [MARK.sub(lambda mark: f"<secret ${_variable_of(mark)}>", line) for line in dist.setup]
    return {
        "job_name": job.title,
        "nodes": dist.nnodes or 1,
        "ntasks_per_node": tasks,
        "gpus_per_node": gpus or None,
        "cpus_per_task": cpus,
        "mem": dist.memory,
        "partition": dist.partition,
        "account": dist.account,
        "time": math.ceil((slurm.parse_duration(dist.time) or 0) / 60),
        "setup": [for_shell(line) for line in setup],
        "stderr_to_stdout": True,
        # The run watches the clock itself; SLURM's warning can come a minute early.
        "signal_delay_s": 0,
        "srun_args": [*_STEP_OPTIONS, *([f"--cpus-per-task={cpus}"] if cpus else [])],
        "additional_parameters": ({} if "no_requeue" in extra else {"requeue": True}) | extra,
        "wckey": None,  # submitit's own is refused by a site that enforces keys.
    }


def _checked_options(job: Job) -> Node:
    """dist.sbatch by submitit's names, without null or false. Refuses what no script can hold."""
    dist = job.settings.dist
    extra = {str(k).lstrip("-").replace("-", "_"): v for k, v in (dist.sbatch or {}).items()}
    for key in extra:
        if key in _SET_BY_ANYRANK:
            raise UserError(
                f"dist.sbatch sets {key}, which anyrank sets.\nUse {_SET_BY_ANYRANK[key]}."
            )
        if not re.fullmatch(r"\w+", key, re.ASCII):
            raise UserError(
                f"dist.sbatch has the key {key!r}, which is no name of an option.\n"
                "Write it as in dist.sbatch={qos:high}."
            )
    extra = {key: value for key, value in extra.items() if value is not None and value is not False}
    # Quoting keeps a value from the shell, but sbatch ends an option where its line ends.
    values = {f"dist.sbatch.{key}": value for key, value in extra.items()}
    values |= {f"dist.{key}": getattr(dist, key) for key in ("partition", "account", "memory")}
    for key, value in (values | {"run_dir": job.folder}).items():
        if _CONTROL_CHARACTER.search(str(value)):
            raise UserError(
                f"{key}={str(value)!r} has a line break or another control character, which a "
                "batch script cannot hold.\nRemove it."
            )
    if found := _FILE_PATTERN.search(str(job.folder)):
        raise UserError(
            f"the run folder {job.folder} has {found[0]} in its path, which SLURM would rewrite "
            "in the name of the job's log.\nChoose another run_dir."
        )
    return extra


def _usable_partitions(asked: str | None, cluster: str | None) -> list[slurm.Partition]:
    partitions = slurm.list_partitions(cluster) or {}
    if asked is None:
        return [partition for name, partition in partitions.items() if name.endswith("*")]
    by_name = {name.rstrip("*"): partition for name, partition in partitions.items()}
    for name in asked.split(","):
        if by_name and name not in by_name:
            raise UserError(f"the cluster has no partition {name}.\n{suggestion(name, by_name)}")
    return [by_name[name] for name in asked.split(",") if by_name]


def _step_options(dist: DistSettings) -> list[str]:
    """For srun: all of the allocation's tasks, unless the config asks for a part of it."""
    options, env = [*_STEP_OPTIONS, "--unbuffered"], os.environ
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


def _describe(request: Node) -> str:
    others = {key: request[key] for key in ("cpus_per_task", "mem", "partition", "account")}
    others |= request["additional_parameters"] | {"requeue": None}
    return (
        f"{request['nodes']} node(s), {request['ntasks_per_node']} task(s) per node, "
        f"{request['gpus_per_node'] or 0} GPU(s) per node, {request['time']} minutes"
    ) + "".join(f", {key} {value}" for key, value in others.items() if value)


def _secret_variables(job: Job) -> dict[str, str]:
    dist, variables = job.settings.dist, job.variables
    marks = [(_variable_of(mark), mark[0]) for line in dist.setup for mark in MARK.finditer(line)]
    marks += [(found[1], found[2]) for found in _EXPORTED.finditer(str(dist.sbatch))]
    return variables | {name: revealed(mark, "dist", variables) or "" for name, mark in marks}


def _export_option(job: Job, asked: object) -> str:
    """sbatch's --export, with the secrets' variables let through, and without their values."""
    names = _EXPORTED.sub(r"\1", str(asked)).split(",")
    if not job.variables or "ALL" in map(str.upper, names):
        return ",".join(names)
    kept = [name for name in names if name.upper() not in ("NONE", "NIL")]
    return ",".join(dict.fromkeys([*kept, *_secret_variables(job)]))


def _variable_of(mark: re.Match[str]) -> str:
    """A shell cannot pick the password out of a URL, so that gets a variable of its own."""
    name = mark["variable"]
    return f"ANYRANK_SECRET_{mark['part']}_OF_{name}" if mark["part"] else name


def run_step(job: Job) -> int:
    """Start the allocation's tasks with srun, from a batch script or an salloc shell."""
    name, signals, passed_on = f"anyrank-{uuid.uuid4().hex[:8]}", StopSignals(), 0
    command = ["srun", f"--job-name={name}", *_step_options(job.settings.dist), *child_command()]
    env = {key: value for key, value in os.environ.items() if not key.startswith(_KEPT_FROM_SRUN)}
    env |= {**as_launcher(), JOB_VARIABLE: job.to_json()}
    with signals.listening():
        srun = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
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
        Result.of_death(job, f"SLURM job {self.id} ended as {ending}.")  # Records it.
        if not job.folder.exists():  # SLURM cannot start a job whose log has no place.
            print_error(f"job {self.id}'s folder {job.folder} is gone.\nRun the command again.")
        if job.kind == "train" and not is_claimed(job.folder) and (run := find_run(job.folder)):
            if state is None and resuming.has_reached_target(job):
                return 0
            # A paused run keeps its status through an attempt that fails before its first step.
            has_failed = ending == "FAILED" and status != INTERRUPTED
            if run.status == "interrupted" and not (has_failed and run.stored.is_paused):
                return INTERRUPTED
        return status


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
                if (run := find_run(job.folder)) and run.attempt().get("slurm_job") == entry.id:
                    remove_queued(job.folder)  # It has begun already.
                else:
                    record_queued(job.folder, job.config, entry.id, entry.cluster)
        if all(job.settings.dist.wait for job in jobs):
            _follow(submitted)
    finally:  # Also if a later job is refused: the others must not run unnoticed.
        if left := [entry for entry in submitted if entry.status is None]:
            print(f"Left with SLURM. Cancel with: {_cancel_command(left)}", file=sys.stderr)
    # An earlier command may have submitted the run only as far as a rung.
    earlier = [entry for entry in submitted if entry.is_from_earlier_command and entry.status == 0]
    begun = [entry for entry in earlier if find_run(entry.job.folder)]
    if paused := [entry for entry in begun if not resuming.has_reached_target(entry.job)]:
        for entry, status in zip(paused, submit_and_follow([e.job for e in paused]), strict=True):
            entry.status = status
    return [entry.status or 0 for entry in submitted]


def _still_queued(job: Job) -> _Submission | None:
    folder = job.folder / "slurm"
    for script in folder.glob("*_submission.sh") if job.kind == "train" else ():
        earlier = script.name.removesuffix("_submission.sh")
        note = folder / f"{earlier}_cluster.txt"
        cluster = note.read_text(encoding="utf-8") if note.exists() else None
        if state := slurm.state_unless_ended(earlier, cluster):
            news = f"Job {earlier} is already {state.lower()} for {job.folder}"
            entry = _Submission(earlier, job, cluster, is_from_earlier_command=True)
            if changes := "\n  ".join(_changes_since_submission(job)):
                raise UserError(
                    f"{news}, with other settings:\n  {changes}\n"
                    f"Choose another run_dir, or first run: {_cancel_command([entry])}"
                )
            log.info(news)
            return entry
    return None


def _changes_since_submission(job: Job) -> list[str]:
    """In the experiment and in how it is trained, since its folder's last job was submitted."""
    last = max(job.folder.glob("slurm/job-*.json"), key=os.path.getmtime)
    configs = Job.from_json(last.read_text(encoding="utf-8")).config, job.config
    return differences(*(identity(c) | flatten({"trainer": c["trainer"]}) for c in configs))


def _submit(job: Job, executor: _Executor) -> _Submission:
    folder, request = executor.folder, _describe(executor.request)
    make_folder(folder)
    job_file = folder / f"job-{uuid.uuid4().hex[:8]}.json"
    # A run may wait in the queue, or return to it, while its code is being edited.
    write_text(job_file, (code.frozen(job) if job.kind == "train" else job).to_json(for_file=True))
    command = [*child_command(), str(job_file)]
    # A job gets its secrets through sbatch's environment, which SLURM keeps for requeues.
    variables = {"SUBMITIT_LOG_LEVEL": "WARNING", **_secret_variables(job)}
    if asked := os.environ.get("SBATCH_EXPORT"):  # Some sites set it, and it wins over the script.
        variables["SBATCH_EXPORT"] = _export_option(job, asked)
    try:
        # Each task replaces submitit's process, whose signal handlers would exit without saving.
        with environment(variables):
            queued = executor.submit(os.execv, command[0], command)
    except submitit.core.utils.FailedJobError as error:
        refusal = f"SLURM refused the job ({request}):\n{str(error).strip()}"
        raise UserError(f"{refusal}\nChange the dist settings.") from error
    if executor.cluster:
        write_text(folder / f"{queued.job_id}_cluster.txt", executor.cluster)
    log.info(f"Submitted job {queued.job_id}: {request}. Its log is in {folder}")
    return _Submission(queued.job_id, job, executor.cluster)


def _follow(submitted: list[_Submission]) -> None:
    """Until each has a status. A signal ends the following, and leaves the jobs running."""
    started = answered = ask_at = time.monotonic()
    prefix = "[{}] " if len(submitted) > 1 else ""
    with (signals := StopSignals()).listening():
        while (waiting := [entry for entry in submitted if entry.status is None]) and not signals:
            # Logs are files, so they can be read far more often than the controller is asked.
            if time.monotonic() < ask_at:
                running = [entry for entry in waiting if "PENDING" not in entry.shown_state]
                for entry in running:
                    entry.show_log(prefix)
                time.sleep(0.3 + len(running) / 100)
                continue
            try:
                listed = {name: slurm.list_jobs(name) for name in {e.cluster for e in waiting}}
                for entry in waiting:
                    entry.update(listed[entry.cluster].get(entry.id), prefix)
                answered = time.monotonic()
            except slurm.SlurmError as error:
                if time.monotonic() - answered > _LONGEST_SILENCE_S:
                    print_error(str(error))
                    break
            ask_at = time.monotonic() + slurm.poll_interval(time.monotonic() - started)
    if waiting:
        raise SystemExit(INTERRUPTED)


def _cancel_command(submitted: list[_Submission]) -> str:
    commands = {entry.cluster: ["scancel", *slurm.on_cluster(entry.cluster)] for entry in submitted}
    for entry in submitted:
        commands[entry.cluster].append(entry.id)
    return "; ".join(map(shlex.join, commands.values()))

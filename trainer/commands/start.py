"""Starting a job: through SLURM, as child processes, or as a rank in this process."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ...general_util import UserError, log, patched, print_error, write_text
from ...general_util.distributed import slurm
from ...general_util.distributed.failure import FAILED, INTERRUPTED, Failure
from ...general_util.distributed.processes import StopSignals, environment, exit_now, flush_output
from ...general_util.distributed.topology import INHERITED, Topology, as_taken, detect_launcher
from ...general_util.logger import tolerating_closed_output
from ..config import DistSettings, Job
from ..config.secrets import describe_secrets
from ..engines import traits_of
from ..launch.fork_server import ForkServer, preload
from ..launch.parallel import stays_in_process
from ..launch.ranks import JOB_VARIABLE, child_command, count_local_ranks, current_topology
from ..runs import code, open_run, pinning, resuming
from ..runs.stopping import StopRequests

if TYPE_CHECKING:
    from ...general_util.distributed.world import World
    from .attempt import Attempt

NO_SLURM = "There is no SLURM cluster here, so this runs on this machine."
_WHERE_STACKS_ARE = "\nThe run folder has stacks-rankN.txt for each rank that answered."
_OTHER_JOBS = {
    "evaluate": "evaluate_job:run_evaluation",
    "replay": "replay_step:run_replay",
    "doctor": "doctor:run_doctor",
}


def wants_slurm(dist: DistSettings) -> bool:
    """Whether SLURM has yet to start the job's tasks."""
    return dist.name == "slurm" and detect_launcher(os.environ) == "none"


def destination_of(dist: DistSettings) -> Literal["dry run", "step", "queue", "here"]:
    if dist.dry_run:
        return "dry run"
    if wants_slurm(dist) and "SLURM_JOB_ID" in os.environ:
        return "step"
    return "queue" if wants_slurm(dist) and slurm.list_partitions(None) is not None else "here"


@tolerating_closed_output()
def start(job: Job, *, raises: bool = False) -> int:
    """Run the job to its end, and return the exit status."""
    dist = job.settings.dist
    topology = current_topology(dist)
    if dist.dry_run:
        return start_on_slurm([job])[0] if topology.rank == 0 else 0
    job = resuming.as_before_requeue(job)
    # A job for SLURM asks the Hub itself: its nodes may have nothing but their cache.
    if job.kind == "train" and job.is_composed and destination_of(dist) == "here":
        job = replace(job, config=pinning.with_commits(job.config, {}))
    if job.kind == "train" and topology.launcher == "none" and topology.world_size == 1:
        run = resuming.earlier_run(job)
        if run and resuming.is_complete(run, job) and not job.settings.remote:
            log.info(resuming.describe_complete(run))
            return 0
    if destination_of(dist) != "here":
        return start_on_slurm([job])[0]
    if wants_slurm(dist):
        log.info(NO_SLURM)
    return run_here(job, topology, raises=raises)


def start_on_slurm(jobs: list[Job]) -> list[int]:
    """The exit statuses of jobs that have one destination, which is not "here"."""
    from ..launch.slurm_submit import print_script, run_step, submit_and_follow

    if (destination := destination_of(jobs[0].settings.dist)) == "queue":
        return submit_and_follow(jobs)
    return list(map(run_step if destination == "step" else print_script, jobs))


def run_here(
    job: Job,
    topology: Topology,
    *,
    isolated: bool = False,
    raises: bool = False,
    server: ForkServer | None = None,
) -> int:
    """The job's exit status. A failure is printed once for all ranks, or raised if `raises`.

    `isolated` gives even one rank a process of its own, whose crash this one survives.
    A sweep passes its `server`, so that all its jobs share one import of torch.
    """
    count = count_local_ranks(job.settings, topology)
    job = resuming.as_before_requeue(job)
    # A module that registers something cannot be imported twice in one process.
    isolated = isolated or (INHERITED not in os.environ and code.has_imported_other_code(job))
    if count > 1 or isolated:
        with (signals := StopSignals()).listening(), closing(ForkServer()) as own:
            return (server or own).run(job, topology.fanned_out(count), signals, {}).report()
    with code.importing_from(job), ExitStack() as thawing:
        # An attempt's tensors lie in cycles. Collecting is quick while torch's objects are frozen.
        while isinstance(outcome := _run_rank(job, topology, raises, thawing), Job):
            job = outcome
            gc.collect()
        if raises or stays_in_process(job):  # A program goes on, and needs the memory.
            gc.collect()
    return outcome


def _run_rank(job: Job, topology: Topology, raises: bool, thawing: ExitStack) -> int | Job:
    """The exit status, or the job that a single rank goes on with."""
    failures: list[Failure] = []
    attempt: Attempt | None = None
    variables = {**os.environ, **topology.as_environment()}
    requests = StopRequests(job.settings.dist, watches_slurm=topology.rank == 0)

    def successor(restart: dict[str, Any]) -> Job:
        # It goes on as a resumed run does, whatever has been edited since the job began.
        return replace(attempt.job if attempt else job, config_files=None, **restart["options"])

    def report(failure: Failure) -> Callable[[], NoReturn] | None:
        # Ranks that wait in a collective can only be started afresh, which a user's script cannot.
        if topology.world_size > 1 and (raises or failure.reporter_rank):
            failure = replace(failure, restart=None)
        failures.append(failure)
        is_reporter = topology.rank == failure.reporter_rank
        # Unless this rank raises it: another's script may be ended before it can show its error.
        is_raised = raises and failure.rank == topology.rank
        if (is_reporter or topology.shows_errors) and not (is_raised or failure.restart):
            print_error(failure.message + (_WHERE_STACKS_ARE if failure.stacks and attempt else ""))
        # If rank 0 is frozen, its neighbours may be too, so all that notice a hang record it.
        if attempt and (is_reporter or failure.stacks):
            for rank, stacks in failure.stacks.items():
                with suppress(OSError):  # Another node may not see the folder.
                    write_text(attempt.job.folder / f"stacks-rank{rank}.txt", stacks)
            attempt.files.record_failure(failure, topology.rank)
        if failure.restart:
            log.warning(failure.restart["notice"])
            if requests.is_asked_to_stop:  # A new process would not know.
                return partial(exit_now, INTERRUPTED)
            return partial(_replace_process, successor(failure.restart), variables)
        return None

    with (
        tolerating_closed_output(),
        requests.listening(),
        environment(topology.as_environment() | job.secrets),
        _failing_on_quiet_exit(topology.rank, report),
        ExitStack() as stack,
    ):
        try:
            preload(job.kind, thawing)
            from ...general_util.distributed.world import joined
            from ...general_util.seeding import keeping_generators
            from . import attempt as training

            stack.enter_context(keeping_generators())
            attempt = training.Attempt(job, requests, stack) if job.kind == "train" else None
            settings = job.settings
            deepspeed = traits_of(settings).uses_deepspeed or settings.dist.name == "deepspeed"
            with (
                joined(job.config, topology, deepspeed=deepspeed, on_failure=report) as world,
                environment(as_taken(os.environ)),
            ):
                return _do_the_work(job, world, attempt)
        except BaseException as error:
            if topology.world_size == 1 and failures and failures[0].restart:
                return INTERRUPTED if requests.is_asked_to_stop else successor(failures[0].restart)
            if raises or (isinstance(error, SystemExit) and not failures):
                raise
            if not failures:  # The ranks had not met yet, so each prints its own error.
                failures.append(Failure.of(error, topology.rank, topology.world_size))
                print_error(failures[0].message)
            return failures[0].status


def _do_the_work(job: Job, world: "World", attempt: "Attempt | None") -> int:
    from ...general_util.accelerator import mention_idle_gpus

    try:
        if attempt:
            if not job.quiet and (secrets := describe_secrets(job.config)):
                log.info(secrets)
            if not traits_of(job.settings).drives_all_gpus:
                mention_idle_gpus(job.settings.trainer.device, world.device, world.topology)
            return attempt.run(world)
        return resolve_name(f"{__package__}.{_OTHER_JOBS[job.kind]}")(job, world)
    except SystemExit as error:
        raise RuntimeError(f"sys.exit({error.code!r}) was called during the run") from error


def _replace_process(job: Job, variables: dict[str, str]) -> NoReturn:
    """Start this rank afresh under the same process id, so that its launcher notices nothing.

    Any thread may call this. The GPU's memory and the folder's lock go as at an exit.
    """
    if job.kind == "train" and not code.snapshot_in_use(job):
        with suppress(UserError):  # The code may have been edited since the job began.
            job = code.with_code_of(open_run(job.folder), job)
    flush_output()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # Native libraries leave their sockets open across an exec.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.chdir(job.working_dir)
    os.execve(sys.executable, child_command(), variables | {JOB_VARIABLE: job.to_json()})


@contextmanager
def _failing_on_quiet_exit(rank: int, report: Callable[[Failure], object]) -> Iterator[None]:
    """os._exit(0) raises nothing, and would tell any launcher that the job has succeeded."""
    real_exit, pid = os._exit, os.getpid()

    def checked_exit(status: int) -> NoReturn:
        # Forked workers end this way, and a module may have kept this function past the job.
        if status % 256 or os.getpid() != pid or os._exit is not checked_exit:
            real_exit(status)
        message = (
            f"rank {rank} called os._exit(0) before the job had finished.\n"
            "Remove that call. A callback can end a run early with run.stop()."
        )
        try:
            report(Failure(None, message, reporter_rank=rank))
        finally:
            exit_now(FAILED)

    with patched("os._exit", checked_exit):
        yield

"""Running a job as one rank, in this process."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from ...general_util.distributed.failure import INTERRUPTED, Failure
from ...general_util.distributed.lifeline import Reporter, reporting_to
from ...general_util.distributed.processes import environment, exit_now, flush_output
from ...general_util.distributed.topology import Topology, marked_as_taken
from ...general_util.errors import UserError, print_error
from ...general_util.files import write_text
from ...general_util.logger import get_child_logger, tolerating_closed_output
from ...general_util.patches import patched
from ..config.job import Job
from ..config.secrets import describe_secrets
from ..engines.traits import traits_of
from ..launch.ranks import JOB_VARIABLE, child_command
from ..runs import code
from ..runs.stopping import StopRequests
from ..runs.stored_run import open_run

if TYPE_CHECKING:
    from .attempt import Attempt

log = get_child_logger("launch")
_WHERE_STACKS_ARE = "\nThe run folder has stacks-rankN.txt for each rank that answered."
_MANY_OBJECTS = 50_000  # Python 3.12 starts with a few hundred frozen ones.


def run_rank(job: Job, topology: Topology, *, raises: bool = False) -> int:
    """The job's exit status. A failure is printed once for all ranks, or raised if `raises`."""
    while isinstance(outcome := _run_once(job, topology, raises), Job):
        job = outcome
        gc.collect()  # The attempt's tensors lie in cycles.
    return outcome


def _run_once(job: Job, topology: Topology, raises: bool) -> int | Job:
    """The exit status, or the job that a single rank goes on with."""
    failures: list[Failure] = []
    attempts: list[Attempt] = []
    variables = {**os.environ, **topology.as_environment()}

    def successor(restart: dict[str, Any]) -> Job:
        agreed = attempts[0].job if attempts else job
        # It goes on as a resumed run does, whatever has been edited since the job began.
        return replace(agreed, config_files=None, **restart["options"])

    def report(failure: Failure) -> Callable[[], NoReturn] | None:
        # Ranks that wait in a collective can only be started afresh, which a user's script cannot.
        if topology.world_size > 1 and (raises or failure.reporter_rank):
            failure = replace(failure, restart=None)
        failures.append(failure)
        is_reporter = topology.rank == failure.reporter_rank
        if failure.restart:
            if is_reporter:
                log.warning(failure.restart["notice"])
                for attempt in attempts:
                    attempt.files.record_restart()
            if requests.is_asked_to_stop:  # A new process would not know.
                return partial(exit_now, INTERRUPTED)
            return partial(_replace_process, successor(failure.restart), variables)
        # Unless this rank raises it: another's script may be ended before it can show its error.
        if (is_reporter or topology.has_own_terminal) and not (
            raises and failure.rank == topology.rank
        ):
            print_error(
                failure.message + (_WHERE_STACKS_ARE if failure.stacks and attempts else "")
            )
        for attempt in attempts:
            for rank, stacks in failure.stacks.items():
                with suppress(OSError):  # Another node may not see the folder.
                    write_text(attempt.job.folder / f"stacks-rank{rank}.txt", stacks)
            # If rank 0 is frozen, its neighbours may be too, so all that notice record it.
            if is_reporter or failure.stacks:
                attempt.files.record_failure(failure, topology.rank)
        return None

    requests = StopRequests(job.settings.dist, watches_slurm=topology.rank == 0)
    with ExitStack() as stack:
        stack.enter_context(tolerating_closed_output())
        stack.enter_context(requests.listening())
        stack.enter_context(environment(topology.as_environment() | job.secrets))
        stack.enter_context(reporting_to(report))
        stack.enter_context(_failing_on_quiet_exit(topology.rank, report))
        try:
            return _join_and_run(job, requests, stack, attempts)
        except BaseException as error:
            if topology.world_size == 1 and failures and failures[0].restart:
                if not requests.is_asked_to_stop:
                    return successor(failures[0].restart)
                return INTERRUPTED
            if raises or (isinstance(error, SystemExit) and not failures):
                raise
            if not failures:  # The ranks had not met yet, so each prints its own error.
                failures.append(Failure.of(error, topology.rank, topology.world_size))
                print_error(failures[0].message)
            return failures[0].status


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
def _failing_on_quiet_exit(rank: int, report: Reporter) -> Iterator[None]:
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
        failure = Failure(None, message, reporter_rank=rank)
        try:
            report(failure)
        finally:
            exit_now(failure.status)

    with patched("os._exit", checked_exit):
        yield


def _join_and_run(
    job: Job, requests: StopRequests, stack: ExitStack, attempts: list["Attempt"]
) -> int:
    # Importing torch makes a million lasting objects, which the collector would scan over and over.
    gc.disable()
    try:
        import torch._dynamo  # noqa: F401 (the first optimizer imports it)

        from ...general_util import dist_utils
        from ...general_util.distributed.gpus import mention_idle_gpus
        from .attempt import Attempt
    finally:
        # A fork server has frozen them already, and thawing would copy their pages.
        # Counting the frozen ones is slow, so that comes second.
        if len(gc.get_objects()) > _MANY_OBJECTS > gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        gc.enable()

    setup = dist_utils.vanilla_torch_dist
    if traits_of(job.settings).uses_deepspeed or job.settings.dist.name == "deepspeed":
        setup = dist_utils.setup_deepspeed_distributed
    elif job.settings.dist.name == "slurm":
        setup = dist_utils.setup_slurm_distributed
    if job.kind == "train":
        attempts.append(Attempt(job, requests, stack))
    with setup(job.config) as world, environment(marked_as_taken(os.environ)):
        try:
            if job.kind == "train":
                if not job.quiet and (secrets := describe_secrets(job.config)):
                    log.info(secrets)
                if not traits_of(job.settings).drives_all_gpus:
                    mention_idle_gpus(job.settings.trainer.device, world.device, world.topology)
                return attempts[0].run(world)
            if job.kind == "evaluate":
                from .evaluate_job import run_evaluation

                return run_evaluation(job, world)
            if job.kind == "replay":
                from .replay_step import run_replay

                return run_replay(job, world)
            from .doctor import run_doctor

            return run_doctor(world)
        except SystemExit as error:
            raise RuntimeError(f"sys.exit({error.code!r}) was called during the run") from error

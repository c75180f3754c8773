"""Running a job as one rank, in this process."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack

from ...general_util.distributed.lifeline import Failure, print_error, reporting_to
from ...general_util.distributed.processes import environment
from ...general_util.distributed.topology import Topology, marked_as_taken
from ..config.job import Job
from ..training.stopping import StopRequests


def run_rank(job: Job, topology: Topology, *, raises: bool = False) -> int:
    """The job's exit status. A failure is printed once for all ranks, or raised if `raises`."""
    failures: list[Failure] = []
    recorders: list[Callable[[Failure, int], None]] = []

    def report(failure: Failure) -> None:
        failures.append(failure)
        is_reporter = topology.rank == failure.reporter_rank
        if (is_reporter or topology.has_own_terminal) and not raises:
            print_error(failure.message)
        if is_reporter:
            for record in recorders:
                record(failure, topology.rank)

    requests = StopRequests(job.settings.dist, watches_slurm=topology.rank == 0)
    with ExitStack() as stack:
        stack.enter_context(requests.listening())
        stack.enter_context(environment(topology.as_environment()))
        stack.enter_context(reporting_to(report))
        try:
            return _join_and_run(job, requests, stack, recorders)
        except BaseException as error:
            if raises or (isinstance(error, SystemExit) and not failures):
                raise
            if not failures:  # The ranks had not met yet, so each prints its own error.
                failures.append(Failure.of(error, topology.rank, topology.world_size))
                print_error(failures[0].message)
            return failures[0].status


def _join_and_run(
    job: Job,
    requests: StopRequests,
    stack: ExitStack,
    recorders: list[Callable[[Failure, int], None]],
) -> int:
    # Importing torch makes a million lasting objects, which the collector would scan over and over.
    gc.disable()
    try:
        import torch._dynamo  # noqa: F401 (the first optimizer imports it)

        from ...general_util import dist_utils
        from ..actions.train import Attempt
    finally:
        gc.freeze()
        gc.enable()
    stack.callback(gc.unfreeze)

    setup = dist_utils.vanilla_torch_dist
    if "deepspeed" in (job.settings.engine_name, job.settings.dist.name):
        setup = dist_utils.setup_deepspeed_distributed
    elif job.settings.dist.name == "slurm":
        setup = dist_utils.setup_slurm_distributed
    if job.kind == "train":
        attempt = Attempt(job, requests, stack)
        recorders.append(attempt.files.record_failure)
    with setup(job.config) as world, environment(marked_as_taken(os.environ)):
        try:
            if job.kind == "train":
                return attempt.run(world)
            if job.kind == "evaluate":
                from ..actions.evaluate import run_evaluation

                return run_evaluation(job, world)
            from ..actions.doctor import run_doctor

            return run_doctor(world)
        except SystemExit as error:
            raise RuntimeError(f"sys.exit({error.code!r}) was called during the run") from error

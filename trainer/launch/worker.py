"""Running a job as one rank, in this process."""

import gc
from collections.abc import Callable
from contextlib import ExitStack

from ...general_util.lifeline import Failure, print_error, reporting_to
from ...general_util.processes import environment
from ...general_util.topology import Topology
from ..job import Job
from ..stopping import StopRequests


def run_rank(job: Job, topology: Topology, *, raises: bool = False) -> int:
    """The job's exit status. A failure is printed once for all ranks, or raised if `raises`."""
    failures: list[Failure] = []
    recorders: list[Callable[[Failure, int], None]] = []

    def report(failure: Failure) -> None:
        failures.append(failure)
        speaks = topology.rank == failure.speaker
        if (speaks or topology.has_own_terminal) and not raises:
            print_error(failure.message)
        for record in recorders * speaks:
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
            if not failures:  # The ranks had not met yet, so each speaks for itself.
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
        from ..experiment import Attempt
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
        recorders.append(attempt.record_failure)
    with setup(job.config) as world:
        try:
            if job.kind == "train":
                return attempt.run(world)
            if job.kind == "evaluate":
                from ..assessment import assess

                return assess(job, world)
            from ..doctor import examine

            return examine(world)
        except SystemExit as error:
            raise RuntimeError(f"sys.exit({error.code!r}) was called during the run") from error

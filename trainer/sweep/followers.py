"""A sweep under a launcher: its first process runs Hydra's sweeper, and the others follow.

Each job runs in its own child processes, so a crash or a hang cannot affect the next job.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from ...general_util.distributed.failure import INTERRUPTED, MISTAKE
from ...general_util.distributed.rendezvous import meet
from ...general_util.distributed.topology import Topology
from ...general_util.errors import RunError, UserError, print_error
from ..config.job import Job
from ..launch.fork_server import ForkServer
from ..launch.start import run_here
from ..storage import code
from ..storage.record_writer import record_death
from .frozen import FrozenInputs


class Followers:
    def __init__(self, topology: Topology, timeout_s: float) -> None:
        self.topology, self.server = topology, ForkServer()
        self._channels = meet(topology, timeout_s)[0]
        self._jobs_run = 0

    def lead(self, job: Job) -> int:
        for channel in self._channels.values():
            channel.send({"job": job.to_json()})
        statuses = [self._run(job)]
        for rank, channel in self._channels.items():
            if (answer := channel.receive()) is None:
                raise RunError(f"process {rank} of this sweep has died.\nRun the command again.")
            statuses.append(answer["status"])
        return INTERRUPTED if INTERRUPTED in statuses else max(statuses)

    def dismiss(self, status: int) -> None:
        self.server.close()
        for channel in self._channels.values():
            channel.send({"status": status})
            channel.close()

    def follow(self) -> int:
        """Run the leader's jobs, and return its exit status."""
        leader = self._channels[0]
        with tempfile.TemporaryDirectory(prefix="anyrank-sweep-") as scratch:
            frozen = FrozenInputs(Path(scratch))
            while (order := leader.receive()) and "job" in order:
                job = Job.from_json(order["job"])
                if not code.can_see_snapshot(job):  # A node with a disk of its own.
                    job = frozen.with_code([job])[0]
                leader.send({"status": self._run(job)})
        leader.close()
        self.server.close()
        return order["status"] if order else 1

    def _run(self, job: Job) -> int:
        self._jobs_run += 1
        key = f"{self.topology.job_key}:job {self._jobs_run}"
        try:
            topology = replace(self.topology, job_key=key)
            return run_here(job, topology, isolated=True, server=self.server)
        except UserError as error:
            if self.topology.has_own_terminal:
                print_error(str(error))
            if self.topology.rank == 0:
                record_death(job.folder, str(error), job.config)
            return MISTAKE

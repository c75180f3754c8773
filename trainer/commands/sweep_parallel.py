"""Running several of a sweep's jobs at a time on this machine."""

import os
import re
import shutil
import signal
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TextIO

from ...general_util.distributed.devices import count_cores
from ...general_util.distributed.failure import INTERRUPTED, MISTAKE
from ...general_util.distributed.processes import handling_stop_signals
from ...general_util.distributed.topology import Topology
from ...general_util.errors import UserError
from ..config.job import Job
from ..launch.fork_server import ForkServer
from ..launch.ranks import ranks_to_start
from ..launch.slots import Machine, Placement, Slot, may_use_gpus
from ..runs.record_writer import record_death
from .start import run_here

# Showing the output of jobs that run side by side: whole lines, each with its job's number.


_TRAINING_LINE = re.compile(r"epoch \d+  step (\d+)/(\d+)  train/")
_WIPE = "\r\x1b[K"
_CHUNK_BYTES = 2**20


class JobOutput:
    """Jobs write to files and not to pipes, so they neither wait for the sweep nor fail with it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_terminal = folder, sys.stdout.isatty()
        self._files: dict[int, list[tuple[BinaryIO, TextIO]]] = {}
        self._percent: dict[int, int] = {}
        self._footer = ""

    def open(self, number: int) -> tuple[Path, Path]:
        """The files for a job's standard output and error."""
        out, err = self._folder / f"{number}.out", self._folder / f"{number}.err"
        self._files[number] = [(out.open("w+b"), sys.stdout), (err.open("w+b"), sys.stderr)]
        return out, err

    def relay(self) -> None:
        for number in self._files:
            self._relay(number, is_last=False)
        self._show_footer("  ".join(f"[{n}] {done}%" for n, done in sorted(self._percent.items())))

    def close(self, number: int) -> None:
        while self._relay(number, is_last=True):
            pass
        for file, _ in self._files.pop(number):
            file.close()
            Path(file.name).unlink(missing_ok=True)
        self._percent.pop(number, None)
        self._show_footer("")

    def say(self, line: str, stream: TextIO | None = None) -> None:
        self._show_footer("")
        print(line, file=stream or sys.stdout, flush=True)

    def _relay(self, number: int, is_last: bool) -> bool:
        """Whether there was anything to read."""
        has_read = False
        for file, stream in self._files[number]:
            start, new = file.tell(), file.read(_CHUNK_BYTES)
            has_read |= bool(new)
            whole = new.rfind(b"\n") + 1
            if len(new) == _CHUNK_BYTES:
                new = new[:whole] or new
            elif not is_last:
                new = new[:whole]
            file.seek(start + len(new))
            for line in new.decode(errors="replace").split("\n"):
                # Of a progress bar, only its last state is left.
                if not (line := line.rstrip("\r").rpartition("\r")[2]):
                    continue
                if self._is_terminal and (steps := _TRAINING_LINE.match(line)):
                    self._percent[number] = 100 * int(steps[1]) // max(int(steps[2]), 1)
                else:
                    self.say(f"[{number}] {line}", stream)
        return has_read

    def _show_footer(self, footer: str) -> None:
        if footer != self._footer:
            self._footer = footer
            print(_WIPE + footer[: shutil.get_terminal_size().columns - 1], end="", flush=True)


_RELAY_INTERVAL_S = 0.1


class ParallelJobs:
    """Each slot has a fork server of its own, so that even a server's death spares other jobs."""

    def __init__(self, topology: Topology, server: ForkServer) -> None:
        self._topology, self._servers = topology, [server]
        self._gpus: list[int] | None = None
        self.slots: list[Slot] = []

    @property
    def is_possible(self) -> bool:
        """Otherwise a launcher has given this process one place among a job's ranks."""
        topology = self._topology
        return topology.world_size == 1 and topology.launcher in ("none", "slurm", "pods")

    def expect(self, job: Job, count: int) -> None:
        """Lets torch be imported for up to `count` such jobs meanwhile."""
        for index in range(min(count, count_cores()[0]) if self.is_possible else 0):
            self._server(index).begin_importing(job)

    def plan(self, jobs: list[Job], asked: int | None, is_cancelled: Callable[[], bool]) -> None:
        """Finished jobs count too, so that a job's threads do not depend on when it runs."""
        self.slots = []
        if len(jobs) < 2 or asked == 1 or not self.is_possible:
            return
        if self._gpus is None and any(may_use_gpus(job.settings) for job in jobs):
            self._gpus = self._servers[0].usable_gpus(jobs[0], is_cancelled)
        gpus = self._gpus or []
        needs = [(job.settings, self._ranks_of(job, len(gpus))) for job in jobs]
        slots = Machine.here(gpus).slots(needs, asked, os.environ)
        self.slots = slots if len(slots) > 1 else []

    def _ranks_of(self, job: Job, gpus: int) -> int:
        try:
            return ranks_to_start(job.settings, self._topology, os.environ, gpus)
        except UserError:  # The job will fail with it, alone.
            return 1

    def _server(self, index: int) -> ForkServer:
        self._servers += [ForkServer() for _ in range(len(self._servers), index + 1)]
        return self._servers[index]

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def run(self, jobs: list[Job], is_stopped: Callable[[], bool]) -> list[int]:
        """Each job's exit status. Once one is interrupted, no other starts."""
        statuses: dict[int, int] = {}
        waiting, free = deque(enumerate(jobs, 1)), list(range(len(self.slots)))
        running: dict[Future[int], tuple[int, int, Placement]] = {}

        def tell_all(received: signal.Signals) -> None:
            for _, _, placement in list(running.values()):
                placement.signalled.append(received)

        def may_start() -> bool:
            return bool(waiting) and not is_stopped() and INTERRUPTED not in statuses.values()

        with (
            tempfile.TemporaryDirectory(prefix="anyrank-sweep-") as scratch,
            handling_stop_signals(tell_all),
            ThreadPoolExecutor(len(self.slots)) as threads,
        ):
            output = JobOutput(Path(scratch))
            try:
                while running or may_start():
                    while free and may_start():
                        (number, job), index = waiting.popleft(), free.pop(0)
                        slot = self.slots[index]
                        output.say(f"Job {number} of {len(jobs)}: {job.folder.name}")
                        placement = Placement(slot, *output.open(number))
                        future = threads.submit(self._run, job, self._server(index), placement)
                        running[future] = number, index, placement
                        if is_stopped():  # The signal came a moment too early to be passed on.
                            placement.signalled.append(signal.SIGINT)
                    for future in wait(running, _RELAY_INTERVAL_S, FIRST_COMPLETED).done:
                        number, index, _ = running.pop(future)
                        output.close(number)
                        statuses[number] = future.result()
                        free.append(index)
                    output.relay()
            finally:
                tell_all(signal.SIGTERM)  # After an error here, the jobs save and end.
        return [statuses.get(number, INTERRUPTED) for number in range(1, len(jobs) + 1)]

    def _run(self, job: Job, server: ForkServer, placement: Placement) -> int:
        # A port that the user has fixed could serve only one of the jobs.
        topology = replace(self._topology, job_key=uuid.uuid4().hex, master_port=None)
        try:
            return run_here(job, topology, isolated=True, server=server, placement=placement)
        except UserError as error:
            placement.print_error(str(error))
            record_death(job.folder, str(error), job.config)
            return MISTAKE

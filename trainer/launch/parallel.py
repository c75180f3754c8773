"""Running jobs side by side, each on its share of this machine. Imports no torch."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...general_util.distributed.devices import count_cores
from ...general_util.distributed.failure import INTERRUPTED, MISTAKE
from ...general_util.distributed.topology import Environment, Topology
from ...general_util.errors import UserError
from ...general_util.redaction import redacted
from ..config.job import Job
from ..config.schema import Settings
from ..engines.traits import traits_of
from ..runs.resuming import as_before_requeue
from ..runs.stored_run import read_record
from .children import POLL_S, OutputFile, Result, StopSignals, Supervisor
from .fork_server import ForkServer
from .ranks import count_local_ranks, ranks_to_start

_FOOTER_INTERVAL_S = 1.0
_VARIABLE = "ANYRANK_SLOT"


@dataclass(frozen=True)
class Slot:
    """A part of the machine, for one job at a time."""

    cores: int
    cpus: Sequence[int] = ()
    """The logical CPUs that its processes are bound to. Without any, they are not bound."""
    gpus: Sequence[int] = ()

    def variables(self, ranks: int, env: Environment) -> dict[str, str]:
        threads = env.get("OMP_NUM_THREADS") or str(max(self.cores // ranks, 1))
        variables = {"OMP_NUM_THREADS": threads}
        if self.gpus:
            name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in env else "CUDA_VISIBLE_DEVICES"
            visible = env[name].split(",") if name in env else range(max(self.gpus) + 1)
            variables[name] = ",".join(str(visible[index]).strip() for index in self.gpus)
        return variables


@dataclass(frozen=True)
class Machine:
    usable_cores: int
    physical_cores: int
    cpus: Sequence[int]
    """Those of one core are neighbours. Empty where a process cannot be bound."""
    gpus: Sequence[int]

    @classmethod
    def here(cls, gpus: Sequence[int]) -> "Machine":
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return cls(*count_cores(), sorted(allowed, key=_place_of), gpus)

    def slots(
        self, jobs: Sequence[tuple[Settings, int]], asked: int | None, env: Environment
    ) -> list[Slot]:
        """As many as were asked for and fit. Any of the jobs, with its ranks, fits any slot."""
        gpus = [self._gpus_for(settings, ranks) for settings, ranks in jobs]
        cores = [ranks * _threads_asked(settings, env) for settings, ranks in jobs]
        limits = [len(jobs), asked or (len(self.gpus) if any(gpus) else 1)]
        for (settings, _), job_gpus, job_cores in zip(jobs, gpus, cores, strict=True):
            if settings.trainer.device == "mps":
                limits.append(1)
            else:
                fit = len(self.gpus) // job_gpus if job_gpus else self.usable_cores // job_cores
                limits.append(fit)
        count = max(min(limits), 1)
        each_cpus, each_gpus = len(self.cpus) // count, max(gpus)
        each_cpus *= each_cpus >= max(cores)  # A machine may have more GPUs than cores.
        return [
            Slot(
                max(min(self.usable_cores, self.physical_cores) // count, 1),
                self.cpus[index * each_cpus : (index + 1) * each_cpus],
                self.gpus[index * each_gpus : (index + 1) * each_gpus],
            )
            for index in range(count)
        ]

    def _gpus_for(self, settings: Settings, ranks: int) -> int:
        if not _may_use_gpus(settings):
            return 0
        # cuda:N counts among all of the machine's GPUs.
        takes_all = traits_of(settings).drives_all_gpus or ":" in settings.trainer.device
        return len(self.gpus) if takes_all else min(ranks, len(self.gpus))


def _may_use_gpus(settings: Settings) -> bool:
    return settings.trainer.device not in ("cpu", "mps")


def _threads_asked(settings: Settings, env: Environment) -> int:
    given = env.get("OMP_NUM_THREADS", "")
    is_given = given.isdecimal() and not settings.trainer.bitwise
    return settings.trainer.threads or (is_given and int(given)) or 1


def _place_of(cpu: int) -> tuple[int, int]:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    with suppress(OSError, ValueError):
        return int(siblings.read_text().replace("-", ",").split(",")[0]), cpu
    return cpu, cpu


class ParallelJobs:
    """Each slot has a fork server of its own, so that even a server's death spares other jobs."""

    def __init__(self, topology: Topology, signals: StopSignals) -> None:
        self._topology, self._signals = topology, signals
        self._gpus: list[int] | None = None
        self._servers: dict[int, ForkServer] = {}
        self.slots: list[Slot] = []
        # Otherwise a launcher has given this process one place among a job's ranks.
        launchers = ("none", "slurm", "pods")
        self.is_possible = topology.world_size == 1 and topology.launcher in launchers

    def server(self, slot: int = 0) -> ForkServer:
        return self._servers.setdefault(slot, ForkServer())

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def begin_importing(self, job: Job, count: int) -> None:
        """Lets torch be imported for up to `count` such jobs meanwhile."""
        for slot in range(min(count, count_cores()[0]) if self.is_possible else 1):
            self.server(slot).begin_importing(job)

    def plan(self, jobs: list[Job], asked: int | None) -> None:
        """Finished jobs count too, so that a job's threads do not depend on when it runs."""
        self.slots = []
        if len(jobs) < 2 or asked == 1 or not self.is_possible:
            return
        if self._gpus is None and any(_may_use_gpus(job.settings) for job in jobs):
            self._gpus = self.server().usable_gpus(jobs[0], self._signals.is_cancelled)
        needs = [(job.settings, self._ranks_of(job)) for job in jobs]
        slots = Machine.here(self._gpus or []).slots(needs, asked, os.environ)
        self.slots = slots if len(slots) > 1 else []

    def _ranks_of(self, job: Job) -> int:
        try:
            return ranks_to_start(job.settings, self._topology, os.environ, len(self._gpus or ()))
        except UserError:  # The job will fail with it, alone.
            return 1

    def run(self, jobs: list[Job]) -> list[int]:
        """Each job's exit status. Once one is interrupted, no other starts."""
        statuses: dict[int, int] = {}
        waiting = deque(enumerate(jobs, 1))
        running: dict[int, tuple[int, Supervisor]] = {}  # By slot, with the job's number.

        def finish(number: int, result: Result) -> None:
            statuses[number] = result.status
            output.close(number, result.errors)
            if result.status == INTERRUPTED:
                waiting.clear()

        with tempfile.TemporaryDirectory(prefix="anyrank-sweep-") as scratch:
            output = JobOutput(Path(scratch))
            try:
                while running or (waiting and not self._signals.is_cancelled()):
                    for slot in range(len(self.slots)):
                        if slot in running or not waiting or self._signals.is_cancelled():
                            continue
                        number, job = waiting.popleft()
                        output.say(f"Job {number} of {len(jobs)}: {job.folder.name}")
                        paths = output.open(number, job.folder)
                        try:
                            running[slot] = number, self._start(job, slot, paths)
                        except UserError as error:
                            finish(number, Result.of_death(job, str(error), MISTAKE))
                    for slot, (number, supervisor) in list(running.items()):
                        if result := supervisor.poll(POLL_S / len(running)):
                            del running[slot]
                            finish(number, result)
                    output.relay()
            except BaseException:
                self._signals.append(signal.SIGTERM)  # So that the jobs save and end.
                for _, supervisor in running.values():
                    supervisor.wait()
                raise
        return [statuses.get(number, INTERRUPTED) for number in range(1, len(jobs) + 1)]

    def _start(self, job: Job, index: int, paths: list[Path]) -> Supervisor:
        # A port that the user has fixed could serve only one of the jobs.
        topology = replace(self._topology, job_key=uuid.uuid4().hex, master_port=None)
        ranks, slot = count_local_ranks(job.settings, topology), self.slots[index]
        shared = slot.variables(ranks, os.environ)
        shared[_VARIABLE] = json.dumps([list(slot.cpus), *map(str, paths)])
        variables = [shared | rank.as_environment() for rank in topology.fanned_out(ranks)]
        return Supervisor(as_before_requeue(job), self.server(index), variables, self._signals)


class JobOutput:
    """Shows whole lines, each with its job's number, and on a terminal how far the jobs are.

    Jobs write to files and not to pipes, so they neither wait for the sweep nor fail with it.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._files: dict[int, list[OutputFile]] = {}
        self._run_folders: dict[int, Path] = {}
        self._has_footer, self._footer_due = False, 0.0

    def open(self, number: int, run_folder: Path) -> list[Path]:
        """The files for a job's standard output and error."""
        paths = [self._scratch / f"{number}.out", self._scratch / f"{number}.err"]
        for path in paths:
            path.touch()
        self._files[number], self._run_folders[number] = list(map(OutputFile, paths)), run_folder
        return paths

    def close(self, number: int, errors: Sequence[str] = ()) -> None:
        with self._files[number][1].path.open("a", errors="replace") as stderr:
            stderr.writelines(f"error: {redacted(message)}\n" for message in errors)
        self._relay(number, has_ended=True)
        for file in self._files.pop(number):
            file.path.unlink()
        self._show_footer("")

    def relay(self) -> None:
        for number in self._files:
            self._relay(number)
        if sys.stdout.isatty() and time.monotonic() >= self._footer_due:
            self._show_footer("  ".join(filter(None, map(self._progress, self._files))))

    def say(self, line: str, stream: Any = None) -> None:
        self._show_footer("")
        print(line, file=stream or sys.stdout, flush=True)

    def _relay(self, number: int, has_ended: bool = False) -> None:
        for file, stream in zip(self._files[number], (sys.stdout, sys.stderr), strict=True):
            for line in filter(None, file.new_lines(has_ended)):
                self.say(f"[{number}] {line}", stream)

    def _progress(self, number: int) -> str | None:
        with suppress(UserError, OSError, ZeroDivisionError):  # It has not begun to train.
            record = read_record(self._run_folders[number])
            return f"[{number}] {100 * record.step // record.total_steps}%"
        return None

    def _show_footer(self, footer: str) -> None:
        if footer or self._has_footer:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{footer[:width]}", end="", flush=True)
        self._has_footer = bool(footer)
        self._footer_due = time.monotonic() + _FOOTER_INTERVAL_S if footer else 0.0


def enter_slot() -> None:
    """In a rank's process, before it has threads. Does nothing for a job that runs alone."""
    if _VARIABLE not in os.environ:
        return
    cpus, *paths = json.loads(os.environ.pop(_VARIABLE))
    if cpus:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)
    streams: tuple[Any, ...] = sys.stdout, sys.stderr
    for descriptor, (stream, path) in enumerate(zip(streams, paths, strict=True), 1):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
        with suppress(AttributeError):
            stream.reconfigure(line_buffering=True)

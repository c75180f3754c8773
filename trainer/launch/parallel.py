"""Running a sweep's jobs side by side, each on its share of this machine. Imports no torch."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, cast

from ...general_util import in_notebook, redacted
from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.processes import StopSignals, count_cores
from ...general_util.distributed.topology import Environment, Topology
from ..config import Job, Settings
from ..config.targets import keys_bound_to_process
from ..engines import traits_of
from ..runs.resuming import as_before_requeue
from .fork_server import ForkServer, OutputFile
from .ranks import count_local_ranks

_VARIABLE = "ANYRANK_SLOT"


def stays_in_process(job: Job) -> bool:
    """Where no child could build it, or show its progress in a notebook."""
    dist, at_once = job.settings.dist, job.settings.sweep.parallel or 1
    is_alone = dist.name == "vanilla" and (dist.nproc or 1) == 1 and at_once == 1
    return bool(keys_bound_to_process(job.config)) or (is_alone and in_notebook())


@dataclass(frozen=True)
class Slot:
    """A part of the machine, for one job at a time."""

    cores: int
    cpus: list[int]
    """The logical CPUs that its processes are bound to. Without any, they are not bound."""
    gpus: list[int]

    def variables(self, ranks: int, env: Environment) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": env.get("OMP_NUM_THREADS") or str(self.cores // ranks or 1)}
        if self.gpus:
            name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in env else "CUDA_VISIBLE_DEVICES"
            visible = env[name].split(",") if name in env else range(max(self.gpus) + 1)
            variables[name] = ",".join(str(visible[index]).strip() for index in self.gpus)
        return variables


def divide_machine(
    jobs: list[tuple[Settings, int]], asked: int | None, gpus: list[int]
) -> list[Slot]:
    """As many slots as were asked for and fit. Any of the jobs, with its ranks, fits any slot."""
    usable_cores, physical_cores = count_cores()
    given = os.environ.get("OMP_NUM_THREADS", "")
    default_threads = max(int(given), 1) if given.isdecimal() else 1
    limits, each_gpus, most_threads = [len(jobs)], 0, 1
    for settings, ranks in jobs:
        trainer = settings.trainer
        # cuda:N counts among all of the machine's GPUs.
        takes_all = traits_of(settings).drives_all_gpus or ":" in trainer.device
        wanted = 0 if trainer.device in ("cpu", "mps") else len(gpus) if takes_all else ranks
        job_gpus = min(wanted, len(gpus))
        threads = ranks * (trainer.threads or (1 if trainer.bitwise else default_threads))
        fit = len(gpus) // job_gpus if job_gpus else usable_cores // threads
        limits.append(1 if trainer.device == "mps" else fit)
        each_gpus, most_threads = max(each_gpus, job_gpus), max(most_threads, threads)
    count = max(min(*limits, asked or (len(gpus) if each_gpus else 1)), 1)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cpus = sorted(allowed, key=lambda cpu: (_core_of(cpu), cpu))
    # A machine may have more GPUs than cores.
    each_cpus = len(cpus) // count if len(cpus) // count >= most_threads else 0
    return [
        Slot(
            max(min(usable_cores, physical_cores) // count, 1),
            cpus[index * each_cpus : (index + 1) * each_cpus],
            gpus[index * each_gpus : (index + 1) * each_gpus],
        )
        for index in range(count)
    ]


def _core_of(cpu: int) -> int:
    """The first of the logical CPUs that share a core with this one."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    with suppress(OSError, ValueError):
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    return cpu


def _say(line: str, stream: Any = None) -> None:
    """In one write, so that the lines of several threads stay whole."""
    print(f"{line}\n", end="", file=stream, flush=True)


def run_side_by_side(
    jobs: list[Job], slots: list[tuple[Slot, ForkServer]], topology: Topology, signals: StopSignals
) -> list[int]:
    """Each job's exit status. Once one is interrupted, no other starts.

    Each slot has a thread and a fork server, so that even a server's death spares other jobs.
    """
    waiting = enumerate(jobs, 1)
    statuses: dict[int, int] = {}

    def take_jobs(slot: Slot, server: ForkServer) -> None:
        for number, job in waiting:
            if signals.is_cancelled() or INTERRUPTED in statuses.values():
                return
            _say(f"Job {number} of {len(jobs)}: {job.folder.name}")
            statuses[number] = run(number, job, slot, server)

    def run(number: int, job: Job, slot: Slot, server: ForkServer) -> int:
        def relay(has_ended: bool = False) -> None:
            for file, stream in zip(files, (sys.stdout, sys.stderr), strict=True):
                for line in filter(None, file.new_lines(has_ended)):
                    _say(f"[{number}] {line}", stream)

        # Jobs write to files and not to pipes, so they neither wait for the sweep nor fail with it.
        with NamedTemporaryFile() as out, NamedTemporaryFile() as err:
            files = [OutputFile(Path(out.name)), OutputFile(Path(err.name))]
            # A port that the user has fixed could serve only one of the jobs.
            place = replace(topology, job_key=out.name, master_port=None)
            ranks = place.fanned_out(count_local_ranks(job.settings, place))
            variables = slot.variables(len(ranks), os.environ)
            variables[_VARIABLE] = json.dumps([slot.cpus, out.name, err.name])
            result = server.run(as_before_requeue(job), ranks, signals, variables, relay)
            relay(has_ended=True)
        for message in result.errors:
            _say(f"[{number}] error: {redacted(message)}".replace("\n", " "), sys.stderr)
        return result.status

    with ThreadPoolExecutor(len(slots)) as pool:
        threads = [pool.submit(take_jobs, *slot) for slot in slots]
        while wait(threads, timeout=1).not_done:
            pass  # Waking up lets this thread handle a signal that another has received.
    for thread in threads:
        thread.result()  # Raises its error, if it had one.
    return [statuses.get(number, INTERRUPTED) for number in range(1, len(jobs) + 1)]


def enter_slot() -> None:
    """In a rank's process, before it has threads. Does nothing for a job that runs alone."""
    if _VARIABLE not in os.environ:
        return
    cpus, *paths = json.loads(os.environ.pop(_VARIABLE))
    with suppress(OSError, AttributeError):  # Without CPUs, or outside Linux, it stays unbound.
        os.sched_setaffinity(0, cpus)
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    cast(Any, sys.stdout).reconfigure(line_buffering=True)

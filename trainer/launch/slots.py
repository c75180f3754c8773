"""Sharing one machine out among jobs that run side by side. Imports no torch."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...general_util.distributed.devices import count_cores
from ...general_util.distributed.topology import Environment
from ...general_util.redaction import redacted
from ..config.schema import Settings

_VARIABLE = "ANYRANK_SLOT"


@dataclass(frozen=True)
class Slot:
    """A part of the machine, for one job at a time."""

    cores: int
    cpus: Sequence[int] = ()
    """The logical CPUs that its processes are bound to. Without any, they are not bound."""
    gpus: Sequence[int] = ()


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
        for (settings, _), own_gpus, own_cores in zip(jobs, gpus, cores, strict=True):
            if settings.trainer.device == "mps":
                limits.append(1)
            else:
                fit = len(self.gpus) // own_gpus if own_gpus else self.usable_cores // own_cores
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
        if not may_use_gpus(settings):
            return 0
        # cuda:N counts among all of the machine's GPUs.
        takes_all = settings.engine_name == "data_parallel" or ":" in settings.trainer.device
        return len(self.gpus) if takes_all else min(ranks, len(self.gpus))


def may_use_gpus(settings: Settings) -> bool:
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


@dataclass(frozen=True)
class Placement:
    """A job in its slot. A thread supervises it, and the main thread hears and shows for it."""

    slot: Slot
    stdout: Path
    stderr: Path
    signalled: list[signal.Signals] = field(default_factory=list)

    def variables(self, ranks: int, env: Environment) -> dict[str, str]:
        slot = self.slot
        variables = {
            _VARIABLE: json.dumps([list(slot.cpus), str(self.stdout), str(self.stderr)]),
            "OMP_NUM_THREADS": env.get("OMP_NUM_THREADS") or str(max(slot.cores // ranks, 1)),
        }
        if slot.gpus:
            name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in env else "CUDA_VISIBLE_DEVICES"
            visible = env[name].split(",") if name in env else None
            own = (visible[index].strip() if visible else str(index) for index in slot.gpus)
            variables[name] = ",".join(own)
        return variables

    def print_error(self, message: str) -> None:
        with suppress(OSError), self.stderr.open("a", errors="replace") as file:
            print(f"error: {redacted(message)}", file=file)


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

"""Reasons to stop: signals, a dead launcher, and SLURM's time limit. Imports no torch.

A handler only takes note. Saving is collective, so it waits for a step that all ranks agree on.
"""

import math
import os
import signal
import time
from contextlib import AbstractContextManager, suppress
from enum import IntEnum

from ...general_util import in_notebook, log
from ...general_util.distributed import slurm
from ...general_util.distributed.failure import INTERRUPTED
from ...general_util.distributed.processes import (
    exit_now,
    handling_stop_signals,
    is_alive,
    launcher_pids,
)
from ..config import DistSettings

_LONGEST_MARGIN_S = 180
_SLURM_POLL_S = 600
_IMPATIENCE_S = 2.0


class Reason(IntEnum):
    """The highest on any rank wins. TERM outranks those that requeue: scancel sends it."""

    NONE = 0
    TIME_LIMIT = 1
    SIGUSR1 = 2
    SIGUSR2 = 3
    LAUNCHER_DIED = 4
    SIGINT = 5
    SIGHUP = 6
    SIGTERM = 7

    @property
    def requeues(self) -> bool:
        return Reason.TIME_LIMIT <= self <= Reason.SIGUSR2

    def __str__(self) -> str:
        words = {"TIME_LIMIT": "SLURM's time limit", "LAUNCHER_DIED": "the launcher's death"}
        return words.get(self.name, self.name)


def seconds_until_stop(job: slurm.JobState, margin_s: float | None) -> float:
    if job.limit_s is None:
        return math.inf
    return job.limit_s - job.elapsed_s - (margin_s or min(job.limit_s / 4, _LONGEST_MARGIN_S))


class StopRequests:
    """What this one rank has noticed."""

    def __init__(self, dist: DistSettings, watches_slurm: bool) -> None:
        self.is_training = False
        """Until then there is nothing to save, so INT, HUP and TERM end the process at once."""
        self._dist = dist
        self._reason = Reason.NONE
        self._launchers = launcher_pids()
        self._job_id = slurm.current_job_id(os.environ) if watches_slurm else None
        self._ask_slurm_at = 0.0 if self._job_id else math.inf
        self._first_interrupt_at = math.inf

    def listening(self) -> AbstractContextManager[object]:
        return handling_stop_signals(self._on_signal)

    def _on_signal(self, received: signal.Signals) -> None:
        reason = Reason[received.name]
        if not self.is_training and not reason.requeues and self._reason < Reason.SIGINT:
            self._reason = reason
            raise KeyboardInterrupt
        if reason == Reason.SIGINT:
            if time.monotonic() - self._first_interrupt_at > _IMPATIENCE_S:
                if in_notebook():  # Ending the kernel would lose all its variables.
                    raise KeyboardInterrupt
                exit_now(INTERRUPTED)  # A later Ctrl-C; launchers repeat the first within moments.
            self._first_interrupt_at = min(self._first_interrupt_at, time.monotonic())
        self._reason = max(self._reason, reason)

    @property
    def is_asked_to_stop(self) -> bool:
        return self._reason >= Reason.LAUNCHER_DIED

    def poll(self) -> Reason:
        if not all(map(is_alive, self._launchers)):
            self._reason = max(self._reason, Reason.LAUNCHER_DIED)
        if not self._reason and time.monotonic() >= self._ask_slurm_at:
            left_s = self.seconds_left(self._dist.stop_margin_s)
            # Asking again when the time is up notices a limit that has been raised.
            self._ask_slurm_at = time.monotonic() + min(left_s, _SLURM_POLL_S)
            self._reason = max(self._reason, Reason.TIME_LIMIT if left_s <= 1 else Reason.NONE)
        return self._reason

    def seconds_left(self, margin_s: float | None) -> float:
        """Until that long before SLURM's time limit."""
        if not self._job_id:
            return math.inf
        with suppress(slurm.SlurmError):
            if job := slurm.job_state(self._job_id):
                return seconds_until_stop(job, margin_s)
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            return int(end) - time.time() - (margin_s or _LONGEST_MARGIN_S)
        return math.inf

    def requeue(self, agreed: Reason) -> bool:
        """Put a batch job back in the queue, if that is what the reason calls for."""
        if not self._job_id or not max(agreed, self._reason).requeues:
            return False
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= self._dist.max_requeues:
            log.warning(f"not requeued: dist.max_requeues={self._dist.max_requeues} is used up.")
            return False
        try:
            job = slurm.job_state(self._job_id)
            # Requeueing a job that has been cancelled meanwhile would revive it.
            if not job or not job.is_batch or job.state != "RUNNING":
                return False
            slurm.command("scontrol", "requeue", self._job_id)
        except slurm.SlurmError as error:
            log.warning(f"not requeued: {error}")
            return False
        return True

"""Making all ranks stop, or save by the clock, at the same step."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ..attempts.stopping import Reason, StopRequests
from ..engines.gradient_use import GradientUse

_INTERVAL_S = 0.25
_MAX_STRIDE = 200  # A ballot holds bytes.


class Consensus:
    """Quick steps share one vote, so that it costs them nothing; rank 0 sets the stride."""

    def __init__(
        self,
        world: World,
        requests: StopRequests,
        is_overdue: Callable[[], bool],
        carrier: GradientUse | None,
    ) -> None:
        """An engine with a `carrier` exchanges flags in each step anyway, with the vote."""
        self.reason, self.save_is_overdue = Reason.NONE, False
        self._world, self._requests, self._is_overdue = world, requests, is_overdue
        self._stride = self._countdown = 1
        self._voted_at = self._ballot_at = time.monotonic()
        self._carrier = carrier
        if carrier:
            carrier.ballot = lambda: self._ballot() if self._countdown == 1 else []

    def after_step(self) -> None:
        self.save_is_overdue = False
        self._countdown -= 1
        if self._countdown == 0:
            carried = self._carrier and self._carrier.take_votes()
            reason, overdue, self._stride = carried or self._highest(self._ballot())
            self.reason, self.save_is_overdue = Reason(reason), bool(overdue)
            self._countdown, self._voted_at = self._stride, self._ballot_at

    def should_stop(self) -> bool:
        """Vote now."""
        self.reason = Reason(self._highest([self._requests.poll()])[0])
        return bool(self.reason)

    def _ballot(self) -> list[int]:
        self._ballot_at = time.monotonic()
        step_s = (self._ballot_at - self._voted_at) / self._stride
        stride = min(int(_INTERVAL_S / max(step_s, 1e-6)), 2 * self._stride, _MAX_STRIDE)
        return [self._requests.poll(), self._is_overdue(), max(stride, 1) * (self._world.rank == 0)]

    def _highest(self, ballot: list[int]) -> list[int]:
        if self._world.size == 1:
            return ballot
        dist.all_reduce(votes := torch.tensor(ballot), dist.ReduceOp.MAX, self._world.control)
        return votes.tolist()

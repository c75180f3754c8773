"""Making all ranks stop, or save by the clock, at the same step."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ..attempts.stopping import Reason, StopRequests

_INTERVAL_S = 0.25
_MAX_STRIDE = 200


class Consensus:
    """Quick steps share one vote, so that it costs them nothing; rank 0 sets the stride."""

    def __init__(
        self, world: World, requests: StopRequests, is_overdue: Callable[[], bool]
    ) -> None:
        self.reason, self.save_is_overdue = Reason.NONE, False
        self._world, self._requests, self._is_overdue = world, requests, is_overdue
        self._stride = self._countdown = 1
        self._voted_at = time.monotonic()

    def after_step(self) -> None:
        self.save_is_overdue = False
        self._countdown -= 1
        if self._countdown <= 0:
            step_s = (time.monotonic() - self._voted_at) / self._stride
            stride = min(int(_INTERVAL_S / max(step_s, 1e-6)), 2 * self._stride, _MAX_STRIDE)
            self.save_is_overdue, self._stride = self._vote(self._is_overdue(), max(stride, 1))
            self._countdown, self._voted_at = self._stride, time.monotonic()

    def should_stop(self) -> bool:
        """Vote now."""
        self._vote(False, 1)
        return bool(self.reason)

    def _vote(self, overdue: bool, stride: int) -> tuple[bool, int]:
        ballot = [int(self._requests.poll()), int(overdue), stride * (self._world.rank == 0)]
        if self._world.size > 1:
            votes = torch.tensor(ballot)
            dist.all_reduce(votes, dist.ReduceOp.MAX, self._world.control)
            ballot = votes.tolist()
        self.reason = Reason(ballot[0])
        return bool(ballot[1]), ballot[2]

"""Checking that the ranks call the same layers, where each call communicates.

While a rank calls what all called in the last pass, it sends nothing. If the ranks part, at least
one of them leaves that script, and asks the others before it starts a collective of its own.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ..config.schema import Settings
from .collectives import new_data_group
from .inputs import Cut
from .traits import traits_of

_END = "nothing further"
# The ranks have just met in the layer before, so only those that went another way take this long.
_MAX_WAIT_S = 120.0


class RollCall:
    def __init__(self, world: World, timeout_s: float, advice: str) -> None:
        self._group, self._ranks = new_data_group(world, "gloo"), world.mesh.data
        self._rank, self._advice = world.rank, advice
        self._wait = timedelta(seconds=min(timeout_s / 2, _MAX_WAIT_S))
        self._scripts: dict[str, list[str]] = {}
        self._script: list[str] = []
        self._called: list[str] | None = None

    @contextmanager
    def during(self, kind: str) -> Iterator[None]:
        """A pass that all data ranks make. Each `kind` has a script of its own."""
        self._script, self._called = self._scripts.get(kind, []), []
        if not self._script:
            dist.barrier(self._group)  # One rank's first batch may take much longer to read.
        try:
            yield
            self.announce(_END)
            self._scripts[kind] = self._called
        finally:
            self._called = None

    def announce(self, name: str) -> None:
        if self._called is None:
            return
        place = len(self._called)
        self._called.append(name)
        if place < len(self._script) and self._script[place] == name:
            return
        self._script = []
        own = torch.tensor([zlib.crc32(name.encode())])
        answers = [torch.empty_like(own) for _ in range(self._ranks)]
        try:
            dist.all_gather(answers, own, self._group, async_op=True).wait(self._wait)
        except RuntimeError as error:
            if "timed out" not in str(error).lower():
                raise
            raise self._refusal(f"rank {self._rank} alone calls {name}") from None
        if any(answer != own for answer in answers):
            names: list[str] = [name] * self._ranks
            dist.all_gather_object(names, name, self._group)
            first, second, *_ = dict.fromkeys(names)
            raise self._refusal(f"one calls {first} where another calls {second}")

    def _refusal(self, finding: str) -> UserError:
        return UserError(f"the ranks call different layers: {finding}.\n{self._advice}")


def roll_call_for(settings: Settings, world: World, cut: Cut) -> RollCall | None:
    if world.mesh.data == 1 or not (traits_of(settings).shards_weights or cut.norms_see_batch):
        return None
    advice = "BatchNorm sees the whole batch only where all call it. Set trainer.micro_batch_size."
    if traits_of(settings).shards_weights:
        advice = (
            "Under FSDP and ZeRO 3, all ranks gather a layer's weights together. Use engine=ddp or "
            "engine.zero_stage=2, or call every layer, if only on no samples."
        )
    return RollCall(world, settings.dist.timeout_s, advice)

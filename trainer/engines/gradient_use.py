"""Which parameters a step has used. The plain loop gives the others no decay and no momentum."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...general_util.distributed.world import World
from ...general_util.errors import UserError


class GradientUse:
    """For engines that give every parameter a gradient, if only zeros, in order to reduce it."""

    def __init__(self, parameters: dict[str, Any], world: World, watches: bool = True) -> None:
        self._world = world
        self._used, self.in_this_pass = set[str](), set[str]()
        self._counts = self.takes_one_gradient = False
        self._pending: Any = None
        self.ballot: Callable[[], list[int]] = list
        """Gives bytes to send along, which spares a vote of all ranks its own all-reduce."""
        self._votes: Tensor | None = None
        for name, parameter in parameters.items() if watches else ():
            parameter.register_post_accumulate_grad_hook(partial(self.note, name))

    def begin_pass(self, counts: bool) -> None:
        """A filler's backward pass does not count, and nor does one that a callback starts."""
        self._counts, self.in_this_pass = counts, set()

    def note(self, name: str, _parameter: Any = None) -> None:
        if self.takes_one_gradient and name in self.in_this_pass:
            raise shared_under_checkpointing(name)
        self.in_this_pass.add(name)
        if self._counts:
            self._used.add(name)

    def unused(self, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        """By any rank, since the last call. A rank that has used them all waits for no other."""
        used, self._used, self._counts = self._used, set(), False
        flags, world = [name in used for name in parameters], self._world
        if world.mesh.data > 1:
            if self._pending:
                self._pending.wait()
            if world.mesh.pipeline == 1:
                shared = torch.tensor([*flags, *self.ballot()], dtype=torch.uint8)
                group, self._votes = world.control, shared[len(flags) :]
            else:  # Its stages each have other parameters.
                shared = torch.tensor(flags, dtype=torch.uint8, device=world.device)
                group = world.data_group
            self._pending = dist.all_reduce(shared, dist.ReduceOp.MAX, group, async_op=True)
            if not all(flags):
                self._pending.wait()
                flags = shared[: len(flags)].tolist()
        return [p for p, flag in zip(parameters.values(), flags, strict=True) if not flag]

    def take_votes(self) -> list[int]:
        """The highest of the ranks' ballots. Empty if none has been sent since the last call."""
        votes, self._votes = self._votes, None
        if votes is None or not len(votes):
            return []
        self._pending.wait()
        return votes.tolist()


def shared_under_checkpointing(name: str) -> UserError:
    return UserError(
        f"{name} gets a gradient twice in one backward pass, as a layer does that is used twice "
        "under reentrant checkpointing, and this engine would reduce only one.\n"
        "Call checkpoint with use_reentrant=False."
    )

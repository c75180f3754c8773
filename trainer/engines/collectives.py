"""What the data ranks exchange besides gradients: tensors, used parameters and called layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _take_tensors

from ...general_util import UserError
from ...general_util.distributed.world import World

Group = dist.ProcessGroup | None
_BUCKET_BYTES = 32 * 2**20
_END, _NAME_BYTES = "nothing further", 256
# The ranks have just met in the layer before, so only those that went another way take this long.
_MAX_WAIT_S = 120.0


def new_data_group(world: World, backend: str | None = None) -> Any:
    """Another group of the ranks that hold the same part of the model. All ranks must call this."""
    stride = world.size // world.mesh.data
    ranks = [list(range(first, world.size, stride)) for first in range(stride)]
    return dist.new_subgroups_by_enumeration(ranks, backend=backend)[0]


def broadcast_all(tensors: Iterable[Tensor], group: Group) -> None:
    """Give every rank of the group its first rank's values."""
    _in_buckets(tensors, partial(dist.broadcast, group=group, group_src=0))


def sum_all(tensors: Iterable[Tensor], group: Group) -> None:
    _in_buckets(tensors, partial(dist.all_reduce, group=group))


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _take_tensors(tensors, _BUCKET_BYTES):  # Each has one type.
        collective(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def gathered(tensor: Tensor, group: Group) -> list[Tensor]:
    by_rank = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(by_rank, tensor.detach(), group)
    return by_rank


class GradientUse:
    """Finds the parameters that no rank has used, which the plain loop gives no decay or momentum.

    It is for engines that give every parameter a gradient, if only zeros, in order to reduce it.
    """

    def __init__(self, parameters: dict[str, Any], world: World) -> None:
        """The engine must call `note` itself for those that are not among the `parameters`."""
        self._world = world
        self._used, self.in_this_pass = set[str](), set[str]()
        self._counts = self.takes_one_gradient = False
        self._pending: Any = None
        for name, parameter in parameters.items():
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
            shared, group = torch.tensor(flags, dtype=torch.uint8), world.control
            if world.mesh.pipeline > 1:  # Its stages each have other parameters.
                shared, group = shared.to(world.device), world.data_group
            self._pending = dist.all_reduce(shared, dist.ReduceOp.MAX, group, async_op=True)
            if not all(flags):
                self._pending.wait()
                flags = shared.tolist()
        return [p for p, flag in zip(parameters.values(), flags, strict=True) if not flag]


def shared_under_checkpointing(name: str) -> UserError:
    return UserError(
        f"{name} gets a gradient twice in one backward pass, as a layer does that is used twice "
        "under reentrant checkpointing, and this engine would reduce only one.\n"
        "Call checkpoint with use_reentrant=False."
    )


class CollectiveOrderCheck:
    """Refuses ranks that call different layers, where each call communicates.

    While a rank calls what all called in the last pass, it sends nothing. If the ranks part, at
    least one leaves that script, and asks the others before it starts a collective alone.
    """

    def __init__(self, world: World, timeout_s: float, shards_weights: bool) -> None:
        self._group, self._shards_weights = new_data_group(world, "gloo"), shards_weights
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
        code = torch.tensor([*name.encode()[-_NAME_BYTES:].ljust(_NAME_BYTES)], dtype=torch.uint8)
        answers = [torch.empty_like(code) for _ in range(self._group.size())]
        try:
            dist.all_gather(answers, code, self._group, async_op=True).wait(self._wait)
        except RuntimeError as error:
            if "timed out" not in str(error).lower():
                raise
            raise self._refusal(f"rank {dist.get_rank()} alone calls {name}") from None
        names = {bytes(answer.tolist()).decode(errors="replace").strip() for answer in answers}
        if len(names) > 1:
            raise self._refusal("one calls {} where another calls {}".format(*sorted(names)))

    def _refusal(self, finding: str) -> UserError:
        advice = (
            "Under FSDP and ZeRO 3, all ranks gather a layer's weights together. Use engine=ddp or "
            "engine.zero_stage=2, or call every layer, if only on no samples."
            if self._shards_weights
            else "BatchNorm sees the whole batch only where all call it. Set "
            "trainer.micro_batch_size."
        )
        return UserError(f"the ranks call different layers: {finding}.\n{advice}")

"""What follows the backward passes: an optimizer with its rates, clipping and loss scale."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...general_util.distributed.world import World, fairscale_groups
from ..optim import fused_adam
from ..optim.groups import Rates, TorchSchedule, members_of, start_late_momentum
from ..tasks.task import Sums, exact_sum
from .task_step import Precision
from .tensor_parallel import split_dimension

ClosureUse = Literal["alone", "after_gradient"]
"""LBFGS takes all gradients from its closure. SAM expects the first to be there already."""


@dataclass(frozen=True)
class UpdatePlan:
    make_optimizer: Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]
    make_schedule: Callable[..., TorchSchedule] | None = None
    closure: ClosureUse | None = None
    max_norm: float | None = None
    phase: str | None = None
    names: Collection[str] = ()
    """Those of the phase's parameters."""
    repeat: int = 1
    every: int = 1

    def select(self, named: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        return {name: p for name, p in named.items() if not self.phase or name in self.names}


def is_torchs(optimizer: torch.optim.Optimizer) -> bool:
    return all(type(m).__module__.startswith("torch.optim") for m in members_of(optimizer))


def with_modes(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Those that train at one point and are evaluated at another, as schedule-free ones are."""
    members = members_of(optimizer)
    return [m for m in members if all(callable(getattr(m, name, 0)) for name in ("train", "eval"))]


@contextmanager
def training_only(chosen: Iterable[Tensor], trained: list[nn.Parameter]) -> Iterator[None]:
    """Meanwhile, the others get no gradients, even if the task sets their flags itself."""
    others = set(trained).difference(chosen)
    for parameter in others:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True
        for parameter in others:
            parameter.grad = None


class Update:
    """Every method is collective."""

    def __init__(
        self, plan: UpdatePlan, trained: dict[str, nn.Parameter], precision: str, world: World
    ) -> None:
        self.plan, self.world, self.named = plan, world, plan.select(trained)
        self.parameters = list(self.named.values())
        self.optimizer = plan.make_optimizer(self.named)
        self.may_draw = not is_torchs(self.optimizer)
        self.rates = Rates(self.optimizer, plan.make_schedule)
        self.precision = Precision(precision, world.device)
        self.watchers: list[Callable[[], None]] = []
        """They see the batch's gradient before it is clipped."""

    @contextmanager
    def without_gradients(self, waiting: list[Tensor]) -> Iterator[None]:
        """Around the passes. Groups that have not started must not count in the norm."""
        yield
        for parameter in waiting:
            if parameter.grad is not None:
                parameter.grad.zero_()

    def leave_out(self, unused: list[Tensor]) -> None:
        for parameter in unused:
            parameter.grad = None

    def apply(self) -> Tensor | None:
        """Clip and step. Returns the gradients' norm, if clipping measured it."""
        mesh = self.world.mesh
        is_split = mesh.tensor * mesh.pipeline > 1
        if not is_split and not self.gradients():
            return None
        if scaler := self.precision.scaler:
            if is_split:  # Zero, or NaN if any shard overflowed: all must skip the same steps.
                self.gradients()[0].add_(self._norm() * 0)
            scaler.unscale_(self.optimizer)
        norm = self.clip()
        start_late_momentum(self.optimizer, len(self.parameters))
        if scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            fused_adam.step(self.optimizer)
        self.clear_gradients()
        return norm

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def clip(self, is_watched: bool = True) -> Tensor | None:
        for watcher in self.watchers if is_watched else ():
            watcher()
        if not self.plan.max_norm:
            return None
        norm = self._norm()
        nn.utils.clip_grads_with_norm_(self.parameters, self.plan.max_norm, norm)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def _norm(self) -> Tensor:
        """Of the whole model's gradient, whichever ranks hold its parts."""
        world, counted = self.world, self.parameters
        if world.mesh.tensor_rank:  # The first peer counts those that are not split.
            counted = [parameter for parameter in counted if split_dimension(parameter) is not None]
        norm = nn.utils.get_total_norm([p.grad for p in counted if p.grad is not None])
        if world.mesh.data == world.size:
            return norm
        square = norm.to(world.device).square()
        dist.all_reduce(square, group=fairscale_groups().get_model_parallel_group())
        dist.all_reduce(square, group=fairscale_groups().get_pipeline_parallel_group())
        return square.sqrt()

    def apply_with_closure(
        self, find_gradient: Callable[[], list[Sums]], seed: Callable[[int], None]
    ) -> tuple[list[Sums], Tensor | None]:
        """For an optimizer that computes the gradient as often as it likes, as LBFGS and SAM do.

        All ranks get the same loss and gradient, and so ask equally often. `seed` gives them the
        same draws again, after that many calls. Returns the first call's sums and gradient norm.
        """
        calls: list[tuple[list[Sums], Tensor | None]] = []
        # Engines reuse their gradients' memory, and LBFGS views each gradient as a vector.
        is_lbfgs = isinstance(self.optimizer, torch.optim.LBFGS)
        layout = torch.contiguous_format if is_lbfgs else torch.preserve_format

        @torch.enable_grad()
        def closure() -> Any:
            self.clear_gradients()
            sums = find_gradient()
            for parameter in self.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.clone(memory_format=layout)
            calls.append((sums, self.clip(is_watched=not calls)))
            seed(len(calls))
            return self._whole_loss(sums)

        seed(0)
        if self.plan.closure == "after_gradient":
            closure()
        self.optimizer.step(closure)
        self.clear_gradients()
        return calls[0] if calls else ([], None)

    def _whole_loss(self, sums: list[Sums]) -> Tensor:
        local = [(float(s["loss"]), float(s["loss/count"])) for s in sums if "loss" in s]
        terms = [term for of_rank in self.world.gather(local) for term in of_rank]
        total, count = exact_sum([loss for loss, _ in terms]), math.fsum(n for _, n in terms)
        is_double = any(p.dtype in (torch.float64, torch.complex128) for p in self.parameters)
        dtype = torch.float64 if is_double else torch.float32
        return torch.tensor(total / (count or 1), dtype=dtype, device=self.world.device)

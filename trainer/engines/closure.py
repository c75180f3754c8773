"""A step of an optimizer that computes the gradient as often as it likes, as LBFGS and SAM do."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..tasks.task import Sums
from .update import Update


class Closure:
    """Collective. All ranks get the same loss and gradient, and so ask equally often."""

    def __init__(
        self, update: Update, accumulate: Callable[[], list[Sums]], seed: Callable[[int], None]
    ) -> None:
        """`seed` gives the ranks the same draws again, after that many calls."""
        self._update, self._accumulate, self._seed = update, accumulate, seed
        self._calls = 0
        self._first: tuple[list[Sums], Tensor | None] = [], None

    def step(self) -> tuple[list[Sums], Tensor | None]:
        """Returns the sums and the gradient norm of the first call, at the step's own weights."""
        self._seed(0)
        if self._update.plan.closure == "after_gradient":
            self()
        self._update.optimizer.step(self)  # type: ignore[arg-type]
        self._update.clear_gradients()
        return self._first

    @torch.enable_grad()
    def __call__(self) -> Tensor:
        update = self._update
        update.clear_gradients()
        sums = self._accumulate()
        # Engines reuse their gradients' memory, and LBFGS views each gradient as a vector.
        is_lbfgs = isinstance(update.optimizer, torch.optim.LBFGS)
        layout = torch.contiguous_format if is_lbfgs else torch.preserve_format
        for parameter in update.parameters:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = parameter.grad.clone(memory_format=layout)
        if self._calls:
            update.clip()
        else:
            self._first = sums, update.show_and_clip()
        self._calls += 1
        self._seed(self._calls)
        return self._whole_loss(sums)

    def _whole_loss(self, sums: list[Sums]) -> Tensor:
        world = self._update.world
        own = [(float(s["loss"]), float(s["loss/count"])) for s in sums if "loss" in s]
        terms = [term for of_rank in world.gather(own) for term in of_rank]
        losses, count = [loss for loss, _ in terms], math.fsum(count for _, count in terms)
        # fsum does not depend on who held what, but raises on infinities of both signs.
        total = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
        is_double = any(
            p.dtype in (torch.float64, torch.complex128) for p in self._update.parameters
        )
        dtype = torch.float64 if is_double else torch.float32
        return torch.tensor(total / (count or 1), dtype=dtype, device=world.device)

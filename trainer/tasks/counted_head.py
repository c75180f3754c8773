"""A language model's last layer at the counted positions only, and its loss a chunk at a time.

The head's own `forward` is replaced during a pass. The engines' hooks around it then gather its
weights as ever, and what it gives leaves the model as its logits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...general_util.tensors import map_tensors

_LOGITS_ON_CPU, _LOGITS_ON_GPU, _FEWEST_ROWS = 2**24, 2**26, 256


def head_of(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return head if isinstance(head, nn.Module) else None


def ends_in_head(model: Any, logits: Callable[[], Tensor]) -> bool:
    """Whether the model leaves its head's outputs as they are. Large ones show a soft cap."""
    given: list[Tensor] = []

    def enlarge(_head: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
        given.append(outputs * 100 + 1000)
        return given[-1].clone()

    with model.get_output_embeddings().register_forward_hook(enlarge):
        found = logits()
    return len(given) == 1 and torch.equal(found, given[0].to(found.dtype))


class CountedHead:
    def __init__(self, may_chunk: bool) -> None:
        self._may_chunk = may_chunk
        self.gives_loss = False
        """Whether the pass gave the summed loss, or else the logits, as one row."""
        # One function for all passes, so that a compiled model is not compiled again.
        self._forward = torch.compiler.disable(self._counted)

    @contextmanager
    def scoring(
        self, model: Any, length: int, places: Tensor, labels: Tensor, wants_logits: bool
    ) -> Iterator[None]:
        """`places` numbers the counted positions through all rows, which have this `length`."""
        head = model.get_output_embeddings()
        patched = vars(head).get("forward")
        is_linear = type(head).forward is nn.Linear.forward and patched is None
        self.gives_loss = self._may_chunk and is_linear and not wants_logits
        self._pass: Any = head, head.forward, length, places, labels
        head.forward = self._forward
        try:
            yield
        finally:
            self._pass = None
            del head.forward
            if patched:
                head.forward = patched

    def _counted(self, hidden: Tensor) -> Tensor:
        head, forward, length, places, labels = self._pass
        # Prompt tuning puts virtual tokens in front.
        hidden = hidden[:, -length:].flatten(0, 1).index_select(0, places)
        if not self.gives_loss:
            return forward(hidden[None])
        operands, device = [hidden, head.weight, head.bias], hidden.device.type
        if not torch.is_grad_enabled():
            operands = map_tensors(Tensor.detach, operands)
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else head.weight.dtype
        with torch.autocast(device, enabled=False):
            return _ChunkedLoss.apply(*operands, labels, dtype)


class _ChunkedLoss(torch.autograd.Function):
    """The sum's gradients are made while each chunk of logits is at hand, so none is made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, dtype: torch.dtype
    ) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        needed = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [t.new_zeros(t.shape, dtype=wide) if needs else None for t, needs in needed]
        of_hidden, of_weight, of_bias = gradients
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        most = (_LOGITS_ON_CPU if hidden.is_cpu else _LOGITS_ON_GPU) // len(weight)
        chunks = -(-len(hidden) // max(most, _FEWEST_ROWS))
        size = max(-(-len(hidden) // max(chunks, 1)), 1)
        buffer, total = hidden.new_empty(size, len(weight)), hidden.new_zeros(1, 1, 1, dtype=wide)
        for start in range(0, len(hidden), size):
            rows, targets = hidden[start : start + size], labels[start : start + size, None]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)]).to(wide)
            if bias is not None:
                logits += bias
            logits -= logits.amax(1, keepdim=True)
            chosen = logits.gather(1, targets)
            sums = logits.exp_().sum(1, keepdim=True)
            total += (sums.log() - chosen).sum()
            if not any(ctx.needs_input_grad):
                continue
            slopes = logits.div_(sums).scatter_add_(1, targets, torch.full_like(chosen, -1))
            if of_bias is not None:
                of_bias += slopes.sum(0)
            slopes = slopes.to(dtype)
            if of_hidden is not None:
                of_hidden[start : start + size] = slopes @ weight
            if of_weight is not None and dtype == wide:
                of_weight.addmm_(slopes.T, rows)
            elif of_weight is not None:
                of_weight += slopes.T @ rows
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        return *map_tensors(factor.reshape(()).mul, ctx.saved_tensors), None, None

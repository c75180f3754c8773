"""Trying something on a model without leaving a trace on it."""

import copy
import io
import logging
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .distributed.processes import call_in_fork
from .errors import RunError
from .seeding import keeping_generators

T = TypeVar("T")
_LIMIT_S = 600
_MOST_EXACT_PARAMETERS = 2**25
_SKETCH_WIDTH = 61  # A prime, so that attention's heads do not all come out the same.


class TrialFailed(Exception):
    """The message is the error that the trial met."""


def try_on_copy(model: nn.Module, trial: Callable[[nn.Module], T], exact: bool = True) -> T:
    """Run `trial` in a forked process, which shares the model's memory until it writes to it.

    Weights, buffers, counters, generators and anything else of the user's stay as they were.
    The model must be on the CPU, and the result must be picklable. A trial that asks how the
    model is wired, and not what it has learnt, need not be `exact`, and is then cheap at any size.
    """
    forks = sys.platform == "linux"  # Elsewhere, system libraries do not survive a fork.

    def outcome() -> tuple[bool, Any]:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                copied = model if forks else deep_copy(model)
                with nullcontext() if exact or not is_large(copied) else _Sketching(copied):
                    return True, trial(copied)
        except Exception as error:
            return False, f"{type(error).__name__}: {error}"

    with nullcontext() if forks else keeping_generators():
        succeeded, result = _in_forked_process(outcome) if forks else outcome()
    if not succeeded:
        raise TrialFailed(result)
    return result


def is_large(model: nn.Module) -> bool:
    sizes = (weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return sum(sizes) > _MOST_EXACT_PARAMETERS


class _Sketching(TorchFunctionMode):
    """Replaces each product with a wide weight by a random linear map that never reads the weight.

    Each row of the result still depends on all of that row of the input, and on no other row.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        dense = (p for p in model.parameters() if type(p) is nn.Parameter and not p.is_sparse)
        self._addresses = {weight.untyped_storage().data_ptr() for weight in dense}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, bias = getattr(func, "__name__", ""), kwargs or {}, None
        if name == "linear" and len(args) > 1 and self._is_wide_weight(args[1]):
            rows, weight, bias = args[0], args[1].T, args[2] if args[2:] else kwargs.get("bias")
        elif name == "addmm" and len(args) == 3 and self._is_wide_weight(args[2]):
            bias, rows, weight = args
        elif name in ("mm", "matmul") and len(args) == 2 and self._is_wide_weight(args[1]):
            rows, weight = args
        elif name == "_grouped_mm" and args[0].dim() == 2 and self._is_wide_weight(args[1][0]):
            rows, weight = args[0], args[1][0]
        else:
            return func(*args, **kwargs)
        # These two refuse what the product would, give its type, and show its size to a counter.
        dtype = (rows[..., :0] @ weight[:0, :0]).dtype
        rows.to("meta", dtype) @ weight.to("meta", dtype)
        signs_in, signs_out, columns = _sketch_of(*weight.shape)
        padded = F.pad(rows.double() * signs_in, (0, -len(weight) % _SKETCH_WIDTH))
        folded = padded.unflatten(-1, (-1, _SKETCH_WIDTH)).sum(-2)
        return (folded[..., columns] * signs_out + (0 if bias is None else bias)).to(dtype)

    def _is_wide_weight(self, tensor: Tensor) -> bool:
        is_wide = tensor.dim() == 2 and not tensor.is_sparse and min(tensor.shape) > _SKETCH_WIDTH
        return is_wide and tensor.untyped_storage().data_ptr() in self._addresses


@cache
def _sketch_of(inputs: int, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled so that the outputs are half as large as the inputs."""
    draws = torch.Generator().manual_seed(0)
    signs_in = torch.randint(2, [inputs], generator=draws) * 2 - 1
    signs_out = torch.randint(2, [outputs], generator=draws) * 2 - 1
    scale = (_SKETCH_WIDTH / inputs) ** 0.5 / 2
    return signs_in, signs_out * scale, torch.randint(_SKETCH_WIDTH, [outputs], generator=draws)


def deep_copy(model: nn.Module, *shared: object) -> nn.Module:
    memo: dict[int, Any] = {id(value): value for value in shared}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # As weight_norm keeps.
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def _in_forked_process(function: Callable[[], tuple[bool, Any]]) -> tuple[bool, Any]:
    def quietly() -> tuple[bool, Any]:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LIMIT_S)
        torch.set_num_threads(1)  # OpenMP's threads are gone, as in a loader's worker.
        logging.disable()
        sys.stdout = sys.stderr = io.StringIO()
        return function()

    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork if threads run.
        outcome, status = call_in_fork(quietly)
    # These depend on the machine's load, so no choice may follow from them.
    if status in (-signal.SIGALRM, -signal.SIGKILL):
        cause = f"took over {_LIMIT_S} s" if status == -signal.SIGALRM else "was killed"
        raise RunError(
            f"a trial of the model on the CPU {cause}.\nFree the machine's cores and memory, and "
            "check that the model's forward pass waits for no other thread or rank."
        )
    return outcome or (False, "it crashed")

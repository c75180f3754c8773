"""Trying something on a model without leaving a trace on it."""

import copy
import io
import logging
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .distributed.processes import call_in_fork
from .errors import RunError
from .seeding import keeping_generators

T = TypeVar("T")
_LIMIT_S = 600
_MOST_EXACT_PARAMETERS = 2**25
_SKETCH_WIDTH = 64
_PLACE_OF_WEIGHT = {"linear": 1, "addmm": 2, "mm": 1, "matmul": 1, "_grouped_mm": 1}


class TrialFailed(Exception):
    """The message is the first line of the error that the trial met."""


def try_on_copy(model: nn.Module, trial: Callable[[nn.Module], T], exact: bool = True) -> T:
    """Run `trial` in a forked process, which shares the model's memory until it writes to it.

    Weights, buffers, counters, generators and anything else of the user's stay as they were.
    The model must be on the CPU, and the result must be picklable. A trial that asks how the
    model is wired, and not what it has learnt, need not be `exact`, and is then cheap at any size.
    """
    forks = sys.platform == "linux"  # Elsewhere, system libraries do not survive a fork.

    def outcome() -> tuple[bool, Any]:
        try:
            copied = model if forks else _deep_copy(model)
            with nullcontext() if exact or not is_large(copied) else _Sketching(copied):
                return True, trial(copied)
        except Exception as error:
            return False, f"{type(error).__name__}: {error}".splitlines()[0]

    # One of the warnings is Python's, of a fork while threads run.
    with keeping_generators(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        succeeded, result = _in_forked_process(outcome) if forks else outcome()
    if not succeeded:
        raise TrialFailed(result)
    return result


def is_large(model: nn.Module) -> bool:
    sizes = (weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return sum(sizes) > _MOST_EXACT_PARAMETERS


class _Sketching(TorchFunctionMode):
    """Each product with a weight folds its input features into a few, and reads that much of it.

    Each row of the result still depends on all of that row of the input, and on no other row.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        dense = (p for p in model.parameters() if type(p) is nn.Parameter and not p.is_sparse)
        self._addresses = {weight.untyped_storage().data_ptr() for weight in dense}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args = getattr(func, "__name__", ""), list(args)
        place = _PLACE_OF_WEIGHT.get(name, len(args))
        if place < len(args) and self._is_weight(args[place]):
            rows, weight = args[place - 1], args[place].T if name == "linear" else args[place]
            # This refuses the shapes that the product would, and shows its size to a counter.
            torch.empty(rows.shape, device="meta") @ torch.empty(weight.shape[-2:], device="meta")
            weight = weight[..., :_SKETCH_WIDTH, :]
            rows = nn.functional.pad(rows, (0, -rows.shape[-1] % weight.shape[-2]))
            rows = rows.unflatten(-1, (-1, weight.shape[-2])).sum(-2)
            args[place - 1 : place + 1] = rows, weight.T if name == "linear" else weight
        return func(*args, **(kwargs or {}))

    def _is_weight(self, tensor: Tensor) -> bool:
        is_matrix = tensor.dim() > 1 and not tensor.is_sparse
        return is_matrix and tensor.untyped_storage().data_ptr() in self._addresses


def _deep_copy(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {}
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

    outcome, status = call_in_fork(quietly)
    # These depend on the machine's load, so no choice may follow from them.
    if status in (-signal.SIGALRM, -signal.SIGKILL):
        cause = f"took over {_LIMIT_S} s" if status == -signal.SIGALRM else "was killed"
        raise RunError(
            f"a trial of the model on the CPU {cause}.\nFree the machine's cores and memory, and "
            "check that the model's forward pass waits for no other thread or rank."
        )
    return outcome or (False, "it crashed")

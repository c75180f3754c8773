"""Trying something on a model without leaving a trace on it."""

import copy
import io
import logging
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .seeding import keeping_generators

T = TypeVar("T")
_LIMIT_S = 600


class TrialFailed(Exception):
    """The message is the error that the trial met."""


def try_on_copy(model: nn.Module, trial: Callable[[nn.Module], T]) -> T:
    """Run `trial` in a forked process, which shares the model's memory until it writes to it.

    Weights, buffers, counters, generators and anything else of the user's stay as they were.
    The model must be on the CPU, and the result must be picklable.
    """
    if sys.platform != "linux":  # Elsewhere, system libraries do not survive a fork.
        with keeping_generators():
            succeeded, result = _outcome(lambda: trial(deep_copy(model)))
    else:
        succeeded, result = _in_forked_process(lambda: _outcome(lambda: trial(model)))
    if not succeeded:
        raise TrialFailed(result)
    return result


def deep_copy(model: nn.Module, *shared: object) -> nn.Module:
    memo: dict[int, Any] = {id(value): value for value in shared}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # As weight_norm keeps.
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def _outcome(trial: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return True, trial()
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"


def _in_forked_process(function: Callable[[], tuple[bool, Any]]) -> tuple[bool, Any]:
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns of any fork beside threads.
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LIMIT_S)
            torch.set_num_threads(1)  # OpenMP's threads are gone, as in a loader's worker.
            logging.disable()
            sys.stdout = sys.stderr = io.StringIO()
            with open(writing, "wb") as pipe:
                pipe.write(pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            answer = pipe.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return pickle.loads(answer) if answer else (False, "it crashed or took too long")

"""The one trial of the model that `auto` and the fp32 masters go by."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...data.batch import MicroBatch, with_channels_last
from ...general_util.accelerator import CPU, Accelerator
from ...general_util.tensors import tensors_in
from ...general_util.trial import TrialFailed, is_large, try_on_copy
from ..engines.inputs import shortened
from ..engines.modules import count_work
from ..engines.task_step import run_on_example
from ..tasks.task import TaskRunner


@dataclass
class ModelFacts:
    """A fact that was not asked for, or could not be found out, keeps its default."""

    multiply_adds: int = 0
    """In one sample's forward pass."""
    takes_channels_last: bool = False
    """It has convolutions, and runs on images in that layout."""
    against_half: str | None = None
    """Why it must stay in fp32, as the end of a sentence."""
    runs: bool = False
    """On a CPU, in the types that its weights have now."""


@dataclass
class ModelTrial:
    """Tries a copy of the model on the CPU."""

    model: nn.Module
    task: TaskRunner
    example: Callable[[], MicroBatch]
    stored_types: dict[str, torch.dtype]
    """Those that the model's code must see its fp32 masters in."""

    def facts(
        self, accelerator: Accelerator, asks_precision: bool, asks_layout: bool, asks_runs: bool
    ) -> ModelFacts:
        """No copy is made unless an answer depends on it."""
        model, facts = self.model, ModelFacts(against_half=self._reason_against_half())
        may_halve = asks_precision and not facts.against_half and accelerator.fast_half_precision()
        may_restride = asks_layout and any(isinstance(m, nn.Conv2d) for m in model.modules())
        if self.stored_types or not (may_halve or may_restride or asks_runs):
            return facts
        example = self.example()

        def trial(copy: nn.Module) -> ModelFacts:
            def run(data: Any) -> Any:
                return run_on_example(self.task, example._replace(data=data), copy)

            data = _shortest(example.data, run)
            facts.runs = asks_runs and _runs_on(data, run)
            try:
                work = count_work(partial(run, data))[""]
            except Exception as error:
                return not_measured(f"{type(error).__name__}: {error}")
            share = _values_in(data) / _values_in(example.data)
            facts.multiply_adds = int(work / share / example.size)
            # A model with x.view(len(x), -1) does not take channels-last.
            facts.takes_channels_last = may_restride and _runs_on(with_channels_last(data), run)
            facts.against_half = self._reason_against_half()  # A guessed task may have changed.
            # The CPU cannot tell what CUDA's autocast refuses. There, the first step does.
            if may_halve and not facts.against_half and accelerator == CPU:
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    if not _runs_on(data, run):
                        facts.against_half = "the model fails under autocast"
            return facts

        def not_measured(error: str) -> ModelFacts:
            """Perhaps it runs only on a GPU. A real fault shows in the first step."""
            if accelerator != CPU and is_large(model):  # Each weight is used about once or more.
                facts.multiply_adds = sum(parameter.numel() for parameter in model.parameters())
            else:
                cause = error.splitlines()[0].rstrip(".")
                facts.against_half = f"the model fails a trial on the CPU ({cause})"
            return facts

        try:
            return try_on_copy(model, trial, exact=False)
        except TrialFailed as error:
            return not_measured(str(error))

    def _reason_against_half(self) -> str | None:
        if self.stored_types:
            return "the model computes in the types that it was stored in"
        if not self.task.compares_logits:
            return "the loss is not known to compare logits, and bf16 rounds 2003 to 2000"
        others = {parameter.dtype for parameter in self.model.parameters()} - {torch.float32}
        return f"the model has weights in {min(map(str, others))}" if others else None


def _shortest(data: Any, run: Callable[[Any], Any]) -> Any:
    """The first tokens alone, if the model takes those. Some models need one length."""
    with suppress(Exception):
        short = shortened(data)
        if short is not data and all(t.isfinite().all() for t in tensors_in(run(short))):
            return short
    return data


def _runs_on(data: Any, run: Callable[[Any], Any]) -> bool:
    with suppress(Exception):
        run(data)
        return True
    return False


def _values_in(data: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(data)) or 1

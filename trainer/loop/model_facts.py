"""One trial of the model, for `auto` and the checks, and the check that a model is causal."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import MicroBatch, with_channels_last
from ...general_util.accelerator import CPU, Accelerator
from ...general_util.distributed.world import World
from ...general_util.errors import UserError
from ...general_util.patches import replaced
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import moved_to, tensors_in
from ...general_util.trial import TrialFailed, is_large, try_on_copy
from ..engines.base import Engine
from ..engines.inputs import shortened
from ..engines.modules import count_work
from ..engines.precision import StoredTypes
from ..engines.state_tree import Holders, StateSnapshot
from ..engines.task_step import run_on_example
from ..tasks.task import TaskRunner
from ..tasks.token_trials import ROUNDING_IN_HALF, sees_later_tokens, wake_zero_layers

_NO_CLASSIFIER = "the loss is not known to compare logits, and bf16 rounds 2003 to 2000"
_SEES_LATER_TOKENS = (
    "the model sees the later tokens that it is to predict, so its loss would mean nothing.\n"
    "Use a causal decoder, or mask its attention. For an encoder such as BERT, add "
    "+model.is_decoder=true"
)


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
    is_causal: bool = False


@dataclass
class ModelTrial:
    """Tries copies of the model on the CPU."""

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
        has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
        may_restride = asks_layout and has_convolutions and not self.stored_types
        if not (may_halve or may_restride or asks_runs or self.task.predicts_next_tokens):
            return facts
        example = self.example()

        def not_measured(error: object) -> ModelFacts:
            """Perhaps it runs only on a GPU. A real fault shows in the first step."""
            if accelerator != CPU and is_large(model):  # Each weight is used about once or more.
                facts.multiply_adds = sum(parameter.numel() for parameter in model.parameters())
            else:
                cause = str(error).splitlines()[0].rstrip(".")
                facts.against_half = f"the model fails a trial on the CPU ({cause})"
            return facts

        def measure(run: Callable[[Any], Any], data: Any) -> None:
            share = _values_in(data) / _values_in(example.data)
            facts.multiply_adds = int(count_work(partial(run, data))[""] / share / example.size)
            # A model with x.view(len(x), -1) does not take channels-last.
            if may_restride:
                facts.takes_channels_last = not _error_of(run, with_channels_last(data))
            facts.against_half = self._reason_against_half()  # A guessed task may have changed.
            # The CPU cannot tell what CUDA's autocast refuses. There, the first step does.
            if may_halve and not facts.against_half and accelerator == CPU:
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    facts.against_half = _error_of(run, data) and "the model fails under autocast"

        def trial(copy: nn.Module) -> ModelFacts:
            def run(data: Any) -> Any:
                return run_on_example(self.task, example._replace(data=data), copy)

            if may_halve or may_restride or asks_runs:
                data = _shortest(example.data, run)
                facts.runs = asks_runs and not _error_of(run, data)
                if (may_halve or may_restride) and (error := _error_of(measure, run, data)):
                    not_measured(error)
            if self.task.predicts_next_tokens:  # It comes last, since it changes the copy.
                with suppress(Exception):
                    facts.is_causal = self._is_causal_at_start(copy, example.data)
            return facts

        try:
            return try_on_copy(model, trial, exact=False)
        except TrialFailed as error:
            return not_measured(error)

    def check_is_causal(self, world: World) -> MicroBatch | None:
        """Collective, for a model that `facts` has not cleared. Returns the example for a check of
        the live model, if no copy runs on it.

        A prompt may rightly be read both ways, and a model may carry a state from pass to pass,
        so only fresh copies on real samples count against it.
        """

        def on_copy(function: Callable[[nn.Module], Any]) -> Any:
            return try_on_copy(self.model, lambda copy: function(self._woken(copy)), exact=False)

        def verdict() -> bool | None:
            with suppress(TrialFailed):
                return sees_later_tokens(self.task, example.data, on_copy)
            return None

        example = world.from_rank_0(self.example)
        if sees_them := world.from_rank_0(verdict):
            raise UserError(_SEES_LATER_TOKENS)
        return example if sees_them is None else None

    def _is_causal_at_start(self, copy: nn.Module, batch: Any) -> bool:
        """This is cheap, and clears most models."""
        short = {**shortened(batch)}
        short["labels"] = short["input_ids"]
        self._woken(copy)
        is_varied = short["labels"].unique().numel() > 2
        return is_varied and not sees_later_tokens(self.task, short, lambda f: f(copy))

    def _woken(self, copy: nn.Module) -> nn.Module:
        wake_zero_layers(copy)
        names = {name for name, _ in copy.named_parameters(remove_duplicate=False)}
        StoredTypes(copy, {k: dtype for k, dtype in self.stored_types.items() if k in names}, copy)
        return copy

    def _reason_against_half(self) -> str | None:
        if self.stored_types:
            return "the model computes in the types that it was stored in"
        if not self.task.compares_logits:
            return _NO_CLASSIFIER
        others = {parameter.dtype for parameter in self.model.parameters()} - {torch.float32}
        return f"the model has weights in {min(map(str, others))}" if others else None


def check_live_model_is_causal(engine: Engine, example: MicroBatch) -> None:
    """Collective. For a model of which no copy runs on a CPU, as with kernels for GPUs alone.

    Its layers that start at zero cannot be woken, so each evaluation makes this check again.
    """
    task, results = engine.task, []

    def on_live_model(function: Callable[[nn.Module], Any]) -> Any:
        def step(model: nn.Module, _batch: Any) -> Tensor:
            results.append(function(model))
            return torch.zeros(())

        with replaced(task, "step", step):  # Only within a step does an engine gather the weights.
            engine.inference(example)
        before.restore()
        return engine.world.broadcast(results.pop())  # All ranks must make the same passes.

    try:
        with keeping_generators(), engine.evaluating():
            before = StateSnapshot(Holders(engine.model))
            # A device's kernels may round otherwise where later tokens go to other experts.
            batch = moved_to(engine.world.device, example.data)
            sees_them = sees_later_tokens(task, batch, on_live_model, ROUNDING_IN_HALF)
    except Exception as error:
        error.add_note(
            "The model ran without gradients, to check that it does not see later tokens. If it "
            "cannot, compute its loss in an anyrank.Task, which is not checked."
        )
        raise
    if sees_them:
        raise UserError(_SEES_LATER_TOKENS)


def _shortest(data: Any, run: Callable[[Any], Any]) -> Any:
    """The first tokens alone, if the model takes those. Some models need one length."""
    with suppress(Exception):
        short = shortened(data)
        if short is not data and all(t.isfinite().all() for t in tensors_in(run(short))):
            return short
    return data


def _error_of(function: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _values_in(data: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(data)) or 1

"""The optimizer step that all engines share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util.distributed.world import World, fairscale_groups
from ...general_util.errors import UserError
from ...general_util.seeding import Stream, derive, seed_everything, seed_torch
from ..config.schema import Settings
from ..tasks.supervised import Sums, Task, per_sample, summed
from .collectives import broadcast_all
from .inference import Inference
from .model import tensor_parallel
from .model.modules import batch_norms, other_buffers, tolerating_lone_samples
from .model.recompute import recompute_activations
from .precision import Precision
from .state import EngineState

_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward


@dataclass(frozen=True)
class EngineInputs:
    model: nn.Module
    """Whole, on the CPU, with its starting weights. The engine takes it over."""
    example: Any
    """Inputs on the CPU, to probe the model with."""
    task: Task
    make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    world: World
    settings: Settings
    precision: str
    channels_last: bool


class Engine:
    """Every method is collective. Subclasses place the model, and change the steps that differ."""

    _state_class = EngineState
    _devices = 1
    """How many devices of this rank share a micro-batch."""

    def __init__(self, inputs: EngineInputs) -> None:
        self.model, self.task = inputs.model, inputs.task
        self.world, self.settings = inputs.world, inputs.settings
        self.mesh, self.device = self.world.mesh, self.world.device
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        built_in = str(self.settings.model["_target_"]).startswith("anyrank.")
        own_task = self.settings.task.get("name") not in ("auto", "classification", "regression")
        self._seed_all = seed_everything if own_task or not built_in else seed_torch
        self._lr_scale: float | None = None
        # Of the ranks that hold one sample's outputs, only one counts it.
        self.reports = self.mesh.tensor_rank == 0 and self.mesh.is_last_stage

        self._forward: Callable[[Any], Any] = self.model
        self.precision = Precision(inputs.precision, self.device)
        self.inference = Inference(self.model, self.world, lambda part: self.model(part.inputs))
        self._place(inputs)
        self._trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = inputs.make_optimizer(self._trained)
        self.state = self._state_class(self.model, self.optimizer, self.precision, self.world)
        self._step_optimizer: Callable[[], Any] = self.optimizer.step
        self._base_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._has_norms = bool(batch_norms(self.model))
        self._has_other_buffers = bool(other_buffers(self.model))

    def _place(self, inputs: EngineInputs) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(inputs)
        self.model.to(self.device)

    def _split_and_recompute(self, inputs: EngineInputs) -> None:
        if self.mesh.tensor > 1:
            plan = self.settings.tensor_plan
            tensor_parallel.apply_plan(self.model, plan, self.world, inputs.example)
        wanted = self.settings.trainer.activation_checkpointing and self.mesh.pipeline == 1
        if wanted and not recompute_activations(self.model):
            raise UserError(
                "trainer.activation_checkpointing finds no nn.Sequential or nn.ModuleList in this "
                "model.\nPut its layers in one, or leave the option out."
            )

    @property
    def base_rate(self) -> float:
        return self._base_rates[0]

    def train_step(self, batch: Batch, lr_scale: float) -> list[Sums]:
        """One optimizer step. Returns the sums of the micro-batches that this rank counts."""
        if lr_scale != self._lr_scale:
            self._lr_scale = lr_scale
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * lr_scale
        lone = self._has_norms and any(part.size < 2 * self._devices for part in batch.parts)
        with tolerating_lone_samples(self.model) if lone else nullcontext():
            sums = self._accumulate(batch)
        self._update()
        if self._has_other_buffers and self.mesh.data > 1:
            broadcast_all(other_buffers(self.model), self.world.data_group)
        return sums if self.reports else []

    def _accumulate(self, batch: Batch) -> list[Sums]:
        sums = []
        for part in batch.parts:
            # Gradients are averaged over the data ranks, so each loss weighs that much more.
            weight = 0.0 if part.span.is_filler else self.mesh.data / batch.size
            with self._reducing(part is batch.parts[-1]):
                result = self._forward_and_backward(batch.step, part, weight)
            if not part.span.is_filler:
                sums.append(result)
        return sums

    def _reducing(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _forward_and_backward(self, step: int, part: MicroBatch, weight: float) -> Sums:
        self.seed(step, part)
        with self.precision.autocast():
            outputs = self._forward(part.inputs)
        values = per_sample(self.task, outputs, part)
        self._backward(values["loss"], weight)
        return summed(values)

    def seed(self, step: int, part: MicroBatch) -> None:
        if self.settings.trainer.overfit:
            step = 0  # Dropout that is a function call cannot be switched off, only held still.
        self._seed_all(derive(self._model_key, step, part.span.number), self.device)

    def _backward(self, losses: Tensor, weight: float) -> None:
        """Backpropagate the sum of the losses, times `weight`."""
        losses, weights = (
            self.precision.scaled(losses),
            _constant(weight, losses.shape, self.device),
        )
        if losses.is_cpu and not torch.overrides.has_torch_function_unary(losses):
            # Tensor.backward's checks are a tenth of a tiny model's step. Gradient hooks still run.
            _run_backward((losses,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            losses.backward(weights)

    def _update(self) -> None:
        limit, is_split = self.settings.trainer.clip_grad_norm, self.mesh.data < self.world.size
        if scaler := self.precision.scaler:
            if is_split:
                # Zero, or NaN if any shard overflowed: all ranks must skip the same steps.
                self._gradients()[0].add_(self._gradient_norm() * 0)
            scaler.unscale_(self.optimizer)
        if limit:
            torch.nn.utils.clip_grads_with_norm_(self._trained, limit, self._gradient_norm())
        if scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self._step_optimizer()
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._trained if parameter.grad is not None]

    def _gradient_norm(self) -> Tensor:
        if self.mesh.data == self.world.size:
            return torch.nn.utils.get_total_norm(self._gradients())
        counted = [
            parameter.grad
            for parameter in self._trained
            if parameter.grad is not None
            and (
                self.mesh.tensor_rank == 0 or tensor_parallel.split_dimension(parameter) is not None
            )
        ]
        square = torch.nn.utils.get_total_norm(counted).to(self.device).square()
        dist.all_reduce(square, group=fairscale_groups().get_model_parallel_group())
        dist.all_reduce(square, group=fairscale_groups().get_pipeline_parallel_group())
        return square.sqrt()


@lru_cache(maxsize=8)
def _constant(value: float, shape: torch.Size, device: torch.device) -> Tensor:
    return torch.full((), value, device=device).expand(shape)

"""The optimizer step that all engines share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util.distributed.world import World, fairscale_groups
from ...general_util.errors import UserError
from ...general_util.seeding import Stream, derive, seed_everything, seed_torch
from ..config.schema import Settings
from ..optim.groups import Rates, start_late_momentum
from ..tasks.task import Sums, Task, prepare_task
from .average import WeightAverage
from .collectives import broadcast_all
from .guards import TrainedSet, check_model_fits, is_sharded, sharing_initialisation
from .inference import Inference
from .losses import CombinedLoss, CountedLoss, leaves_of, zeroed_gradients
from .model import tensor_parallel
from .model.modules import batch_norms, other_buffers, tolerating_lone_samples
from .model.recompute import recompute_activations
from .precision import Precision
from .state import EngineState
from .task_step import StepCall, TaskStep, run_on_example

_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward


@dataclass(frozen=True)
class EngineInputs:
    model: nn.Module
    """Whole, on the CPU, with its starting weights, maybe mapped. The engine takes it over."""
    example: Callable[[], MicroBatch]
    """Reads two samples, for the engines that must try a copy of the model to split it."""
    task: Task
    make_optimizer: Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]
    world: World
    settings: Settings
    precision: str
    channels_last: bool

    def trial(self) -> Callable[..., Any]:
        """A function that runs a copy of the model on the example."""
        return partial(run_on_example, self.task, self.example())


class Engine:
    """Every method is collective. Subclasses place the model, and change the steps that differ."""

    isolates_micro_batches = False
    """Whether each micro-batch starts from the buffers that the step began with."""
    _state_class = EngineState
    _devices = 1
    """How many devices of this rank share a micro-batch."""

    def __init__(self, inputs: EngineInputs) -> None:
        self.model, self.task = inputs.model, inputs.task
        self.world, self.settings = inputs.world, inputs.settings
        self.mesh, self.device = self.world.mesh, self.world.device
        check_model_fits(self.model, self.task, self.settings, self.world)
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        nodes = self.settings.model, self.settings.task
        is_built_in = all(str(n.get("_target_", "anyrank.")).startswith("anyrank.") for n in nodes)
        self._seed_all = seed_torch if is_built_in else seed_everything
        # Of the ranks that hold one sample's outputs, only one counts it.
        self.reports = self.mesh.tensor_rank == 0 and self.mesh.is_last_stage
        self.loss_factor = self.mesh.data
        """Undoes the averaging of gradients over the data ranks."""

        self._step = TaskStep(self.model, self.task)
        self._forward: Callable[[StepCall], Any] = self._step.forward
        self.precision = Precision(inputs.precision, self.device)
        in_evaluation = Precision(self.settings.trainer.eval_precision, self.device)
        self.inference = Inference(self._step, self.task, self.world, self._step, in_evaluation)
        self._place(inputs)
        prepare_task(self.task, self.device)
        named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._trained = list(named.values())
        self.optimizer = inputs.make_optimizer(named)
        self._rates = Rates(self.optimizer)
        self.state = self._state_class(self.model, self.optimizer, self.precision, self.world)
        self._step_optimizer: Callable[[], Any] = self.optimizer.step
        self._trained_set = TrainedSet(self.model)
        self._has_norms = bool(batch_norms(self.model))
        self._has_other_buffers = bool(other_buffers(self.model))

    def _place(self, inputs: EngineInputs) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(inputs)
        self.model.to(self.device)

    def _split_and_recompute(self, inputs: EngineInputs) -> None:
        if self.mesh.tensor > 1:
            plan = self.settings.tensor_plan
            tensor_parallel.apply_plan(self.model, plan, self.world, inputs.trial())
        wanted = self.settings.trainer.activation_checkpointing and self.mesh.pipeline == 1
        if wanted and not recompute_activations(self.model):
            raise UserError(
                "trainer.activation_checkpointing finds no nn.Sequential or nn.ModuleList in this "
                "model.\nPut its layers in one, or leave the option out."
            )

    @cached_property
    def average(self) -> WeightAverage | None:
        decay = self.settings.trainer.ema
        return (
            WeightAverage(self.state, decay, self.inference.release_parameters) if decay else None
        )

    @property
    def base_rate(self) -> float:
        """The rate that the log shows, before the schedule's factor."""
        if self.settings.param_groups and "lr" in self.settings.optimizer:
            return float(self.settings.optimizer["lr"])
        return self._rates.base[0]

    def train_step(self, batch: Batch, lr_scale: float) -> list[Sums]:
        """One optimizer step. Returns the sums of the micro-batches that this rank counts."""
        if batch.step + 1 in (self.settings.trainer.skip_steps or ()):
            return []
        waiting = self._rates.apply(self.optimizer, batch.step, lr_scale)
        with ExitStack() as stack:
            if self._has_norms and any(part.size < 2 * self._devices for part in batch.parts):
                stack.enter_context(tolerating_lone_samples(self.model))
            if batch.step == 0 and self.mesh.data > 1 and not is_sharded(self.settings):
                stack.enter_context(sharing_initialisation(self.model, self.world))
            if waiting:
                stack.enter_context(self._without_gradients(waiting))
            sums = self._accumulate(batch)
        self._trained_set.check()
        norm = self._update()
        if self._has_other_buffers and self.mesh.data > 1:
            broadcast_all(other_buffers(self.model), self.world.data_group)
        if self.mesh.tensor > 1:
            tensor_parallel.share_unsplit(self._trained)
        if self.average:
            self.average.update()
        if norm is not None and self.mesh.data_rank == 0:
            # A step that overflows in fp16 is skipped, and has no norm.
            sums.append({"grad_norm": norm.nan_to_num(0, 0), "grad_norm/count": norm.isfinite()})
        return sums if self.reports else []

    def _loss_of(self, batch: Batch) -> CountedLoss | CombinedLoss:
        return CombinedLoss(self, batch) if self.task._combines else CountedLoss(self, batch)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss = self._loss_of(batch)
        for part in batch.parts:
            with self._reducing(part is batch.parts[-1]):
                loss.backward(part)
        return loss.sums

    def _reducing(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def _without_gradients(self, parameters: list[Tensor]) -> Iterator[None]:
        """Keeps the gradients of groups that have not started out of the norm."""
        yield
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.zero_()

    def lending_weights(self) -> AbstractContextManager[Any]:
        """Surrounds the user's callbacks, which may change the weights between steps."""
        return nullcontext()

    def after_callbacks(self) -> None:
        """A callback that generates samples or computes saliency must not change the next step."""
        if not self.model.training:
            self.model.train()
        self._clear_gradients()

    def seed(self, step: int, number: int) -> None:
        """`number` is the micro-batch's place in its global batch."""
        if self.settings.trainer.overfit:
            step = 0  # Dropout that is a function call cannot be switched off, only held still.
        self._seed_all(derive(self._model_key, step, number), self.device)

    def forward(self, step: int, call: StepCall) -> Any:
        self.seed(step, call.part.span.number)
        if not self.watchers:
            with self.precision.autocast():
                return self._forward(call)
        with self.precision.autocast(), ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher(step, call))
            return self._forward(call)

    @cached_property
    def watchers(self) -> list[Callable[[int, StepCall], AbstractContextManager[Any]]]:
        """Contexts around each forward pass of training, through which replay and verify look."""
        return []

    def backward(self, losses: Tensor, weight: float) -> None:
        """Backpropagate the sum of the losses, times `weight`."""
        if weight:
            if not losses.requires_grad:
                raise UserError("the loss does not depend on any parameter that is trained.")
            self._backward(losses, weight)
            return
        # The other ranks wait for this pass, even though it adds nothing.
        if not losses.requires_grad:
            losses = torch.stack([parameter.sum() for parameter in self._trained])
        with zeroed_gradients({*leaves_of(losses), *self._trained}):
            self._backward(losses, weight)

    def _backward(self, losses: Tensor, weight: float) -> None:
        losses = self.precision.scaled(losses)
        weights = _constant(weight, losses.shape, losses.dtype, self.device)
        if losses.is_cpu and not torch.overrides.has_torch_function_unary(losses):
            # Tensor.backward's checks are a tenth of a tiny model's step. Gradient hooks still run.
            _run_backward((losses,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            losses.backward(weights)

    def _update(self) -> Tensor | None:
        """Clip and step. Returns the gradients' norm, if clipping measured it."""
        if scaler := self.precision.scaler:
            if self.mesh.data < self.world.size:
                # Zero, or NaN if any shard overflowed: all ranks must skip the same steps.
                self._gradients()[0].add_(self._gradient_norm() * 0)
            scaler.unscale_(self.optimizer)
        norm = self._clip()
        start_late_momentum(self.optimizer, len(self._trained))
        if scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self._step_optimizer()
        self._clear_gradients()
        return norm

    def _clip(self) -> Tensor | None:
        if not (limit := self.settings.trainer.clip_grad_norm):
            return None
        norm = self._gradient_norm()
        torch.nn.utils.clip_grads_with_norm_(self._trained, limit, norm)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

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
def _constant(value: float, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device).expand(shape)

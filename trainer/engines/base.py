"""The optimizer step that all engines share, and state by plain parameter name."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.feed import Batch, MicroBatch
from ...general_util.errors import UserError
from ...general_util.seeding import Stream, derive, seed_everything, seed_torch
from ...general_util.world import World, fairscale_groups
from ..config.schema import Settings
from ..tasks import Sums, Task, per_sample, summed
from . import tensor_parallel
from .collectives import broadcast_all
from .modules import batch_norms, other_buffers, tolerating_lone_samples
from .recompute import recompute_activations

Entry = tuple[str, Any]
"""A key of docs/formats.md, and a whole tensor or a JSON value."""
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()
_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward


@dataclass(frozen=True)
class Ingredients:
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

    _devices = 1
    """How many devices of this rank share a micro-batch."""

    def __init__(self, ingredients: Ingredients) -> None:
        self.model, self.task = ingredients.model, ingredients.task
        self.world, self.settings = ingredients.world, ingredients.settings
        self.mesh, self.device = self.world.mesh, self.world.device
        groups = fairscale_groups()
        self._data_group = groups.get_data_parallel_group() if groups else None
        self._autocast_type = AUTOCAST_TYPES.get(ingredients.precision)
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        built_in = str(self.settings.model["_target_"]).startswith("anyrank.")
        own_task = self.settings.task.get("name") not in ("auto", "classification", "regression")
        self._seed_all = seed_everything if own_task or not built_in else seed_torch
        self._weights: dict[tuple[float, torch.Size], Tensor] = {}
        self._lr_scale: float | None = None
        # Of the ranks that hold one sample's outputs, one counts it.
        self.reports = (self.mesh.tensor_rank, self.mesh.pipeline_rank) == (
            0,
            self.mesh.pipeline - 1,
        )

        self._forward: Callable[[Any], Any] = self.model
        self._place(ingredients)
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self._trained = list(self.parameters.values())
        self.optimizer = ingredients.make_optimizer(self._trained)
        self._step_optimizer: Callable[[], Any] = self.optimizer.step
        self._base_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._has_norms = bool(batch_norms(self.model))
        self._has_other_buffers = bool(other_buffers(self.model))
        fp16 = ingredients.precision == "fp16"
        self._scaler = torch.amp.GradScaler(self.device.type) if fp16 else None

    def _place(self, ingredients: Ingredients) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(ingredients)
        self.model.to(self.device)

    def _split_and_recompute(self, ingredients: Ingredients) -> None:
        if self.mesh.tensor > 1:
            plan = self.settings.tensor_plan
            tensor_parallel.apply_plan(self.model, plan, self.world, ingredients.example)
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
        with tolerating_lone_samples(self.model) if lone else _NOTHING:
            sums = self._accumulate(batch)
        self._update()
        if self._has_other_buffers and self.mesh.data > 1:
            broadcast_all(other_buffers(self.model), self._data_group)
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
        return _NOTHING

    def _forward_and_backward(self, step: int, part: MicroBatch, weight: float) -> Sums:
        self.seed(step, part)
        with self._autocast():
            outputs = self._forward(part.inputs)
        values = per_sample(self.task, outputs, part)
        self._backward(values["loss"], weight)
        return summed(values)

    def seed(self, step: int, part: MicroBatch) -> None:
        if self.settings.trainer.overfit:
            step = 0  # Dropout that is a function call cannot be switched off, only held still.
        self._seed_all(derive(self._model_key, step, part.span.number), self.device)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._autocast_type is None:
            return _NOTHING
        return torch.autocast(self.device.type, self._autocast_type)

    def _backward(self, losses: Tensor, weight: float) -> None:
        """Of the samples' losses, each times `weight`."""
        if (weights := self._weights.get(key := (weight, losses.shape))) is None:
            weights = torch.full((), weight, device=self.device).expand(losses.shape)
            self._weights[key] = weights
        if self._scaler:
            losses = self._scaler.scale(losses)
        if losses.is_cpu and type(losses) is Tensor:
            # Tensor.backward's checks are a tenth of a tiny model's step.
            _run_backward((losses,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            losses.backward(weights)

    def _update(self) -> None:
        limit, is_split = self.settings.trainer.clip_grad_norm, self.mesh.data < self.world.size
        if self._scaler:
            if is_split:
                # Zero, or NaN if any shard overflowed: all ranks must skip the same steps.
                self._gradients()[0].add_(self._gradient_norm() * 0)
            self._scaler.unscale_(self.optimizer)
        if limit:
            torch.nn.utils.clip_grads_with_norm_(self._trained, limit, self._gradient_norm())
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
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

    def set_training(self, training: bool) -> None:
        """Evaluation uses data rank 0's statistics everywhere, since those are saved."""
        self.model.train(training)
        if not training and self.mesh.data > 1:
            broadcast_all(self.model.buffers(), self._data_group)

    def infer(self, part: MicroBatch) -> Any:
        """Outputs in fp32, as the saved weights give them. None on ranks that hold none."""
        return None if part.span.is_filler else self.model(part.inputs)

    def export_weights(self) -> Iterator[Entry]:
        """Whole on rank 0, one tensor at a time. Every rank must run through it."""
        for name, value in self.model.state_dict(keep_vars=True).items():
            is_parameter = isinstance(value, nn.Parameter)
            yield f"model/{name}", self._whole(value, value) if is_parameter else value

    def export_optimizer(self) -> Iterator[Entry]:
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                alike = isinstance(value, Tensor) and value.shape == parameter.shape
                yield f"optimizer/{name}/{key}", self._whole(parameter, value) if alike else value
        yield from self._export_shared_state()

    def _export_shared_state(self) -> Iterator[Entry]:
        # Some optimizers keep counters and estimates beside their settings.
        if not type(self.optimizer).__module__.startswith("torch.optim"):
            for index, group in enumerate(self.optimizer.param_groups):
                for key, value in group.items():
                    if key != "lr" and isinstance(value, bool | int | float):
                        yield f"group/{index}/{key}", value
        if self._scaler:
            state = self._scaler.state_dict()
            yield "loss_scale", {"scale": state["scale"], "good_steps": state["_growth_tracker"]}

    def import_optimizer(self, entries: Iterable[Entry]) -> None:
        for key, value in entries:
            kind, _, rest = key.partition("/")
            owner, _, field = rest.rpartition("/")
            if kind == "optimizer" and owner in self.parameters:
                self._import_state(self.parameters[owner], field, value)
            elif kind == "group":
                self.optimizer.param_groups[int(owner)][field] = value
            elif kind == "loss_scale":
                self._import_loss_scale(value["scale"], value["good_steps"])

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key == "step":
            value = self._placed_step(value, self.device)
        elif isinstance(value, Tensor):
            value = self._shard(parameter, value)
        self.optimizer.state[parameter][key] = value

    def _placed_step(self, step: Tensor, device: torch.device) -> Tensor:
        on_device = any(self.optimizer.defaults.get(key) for key in ("fused", "capturable"))
        return step.to(device if on_device else "cpu", copy=True)

    def _import_loss_scale(self, scale: float, good_steps: int) -> None:
        if self._scaler:
            state = {**self._scaler.state_dict(), "scale": scale, "_growth_tracker": good_steps}
            self._scaler.load_state_dict(state)

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        return tensor_parallel.gather(parameter, local)

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        local = tensor_parallel.take_shard(parameter, whole)
        if local.shape != parameter.shape:
            return local.to(self.device, copy=True)
        # Fused optimizers need state laid out as its parameter is.
        return torch.empty_like(parameter, dtype=local.dtype).copy_(local)

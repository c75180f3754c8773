"""DeepSpeed's ZeRO, stages 0 to 3.

Mixed precision is autocast over fp32 weights, as in the other engines. From stage 1 on, optimizer
state lives in flat partitions; it is taken apart by parameter here, since DeepSpeed's own
checkpoints are tied to one number of ranks.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero_state
from torch import Tensor
from torch.nn import functional as F

from ...data.feed import MicroBatch
from ...general_util.errors import UserError, suggestion
from ...general_util.logger import get_child_logger
from ...general_util.world import fairscale_groups
from . import tensor_parallel
from .base import Engine, Entry, Ingredients
from .zero_config import deepspeed_config

log = get_child_logger("deepspeed")
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # As in torch's GradScaler.


class ZeroEngine(Engine):
    def __init__(self, ingredients: Ingredients) -> None:
        super().__init__(ingredients)
        try:
            self._engine = deepspeed.initialize(
                model=self.model,
                optimizer=self.optimizer,
                config=self._config,
                mpu=fairscale_groups(),
                dist_init_required=False,
            )[0]
        except (ValueError, AssertionError) as error:
            if self.settings.engine.config or self.settings.engine.config_file:
                raise UserError(f"DeepSpeed refuses its settings: {error}") from error
            raise
        for key in sorted(self._config.keys() - self._config.asked):
            advice = suggestion(key, self._config.asked)
            log.warning(f"DeepSpeed ignores the setting {key}. {advice}")
        self._forward, self._zero = self._engine, self._engine.optimizer
        if self._stage > 0:
            self.optimizer = self._zero.optimizer  # For Adagrad, it is another one than ours.
        if self._stage == 3 and not self.settings.engine.offload:
            # fp32 weights are their own master copy, so DeepSpeed's second one is dropped.
            weights = self._zero.fp16_partitioned_groups_flat
            for master, own in zip(self._partitions(), weights, strict=True):
                master.data = own.data
        self._scale: float | None = None
        self._good_steps = 0
        self._scaler = self._engine.torch_autocast_z0_gradscaler
        if ingredients.precision == "fp16" and self._stage > 0:
            # ZeRO's own scaler for autocast clips before it unscales, and sees one partition only.
            self._zero.torch_autocast_gradscaler = None
            self._set_scale(_FIRST_SCALE)

    def _place(self, ingredients: Ingredients) -> None:
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # DeepSpeed would set these off in every collective.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        self._stage = self.settings.engine.zero_stage
        self._config = deepspeed_config(self.settings, ingredients.precision)
        self._split_and_recompute(ingredients)
        self._shapes: dict[Tensor, torch.Size] = {p: p.shape for p in self.model.parameters()}
        if self._stage < 3:
            self.model.to(self.device)
            return
        # One parameter at a time: the whole model may not fit on the device.
        deepspeed.zero.Init(self.model, config_dict_or_path=self._config, dtype=torch.float32)
        for buffer in self.model.buffers():
            buffer.data = buffer.to(self.device)

    def set_training(self, training: bool) -> None:
        if self._stage == 3:
            # Evaluation leaves parameters gathered, or on their way, for a backward pass.
            self._engine.empty_partition_cache()
        super().set_training(training)

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, losses: Tensor, weight: float) -> None:
        self._engine.backward(losses.sum() * weight, scale_wrt_gas=False)

    def _update(self) -> None:
        self._engine.step()
        if self._scale is not None:
            applied = self._engine.was_step_applied()
            self._good_steps = (self._good_steps + 1) % _GROWTH_INTERVAL if applied else 0
            if self._good_steps == 0:
                self._set_scale(self._scale * (2 if applied else 0.5))

    def _set_scale(self, scale: float) -> None:
        self._scale = scale
        self._zero.override_loss_scale(scale)

    def infer(self, part: MicroBatch) -> Any:
        # At stage 3 the others need this rank's slices, also when it has only a filler.
        return self.model(part.inputs) if self._stage == 3 else super().infer(part)

    def _whole(self, parameter: Tensor, local: Tensor) -> Tensor:
        if self._stage < 3:
            return super()._whole(parameter, local)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def _partitions(self) -> list[Tensor]:
        if self._stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        return self._zero.single_partition_of_fp32_groups

    def export_optimizer(self) -> Iterator[Entry]:
        if self._stage == 0:
            yield from super().export_optimizer()
            return
        partition = self._partitions()[0]
        state = self.optimizer.state.get(partition, {})
        for name, parameter in self.parameters.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == partition.shape:
                    value = zero_state.safe_get_full_optimizer_state(parameter, key)
                    value = tensor_parallel.gather(parameter, value)
                yield f"optimizer/{name}/{key}", value
        yield from self._export_shared_state()
        if self._scale is not None:
            yield "loss_scale", {"scale": self._scale, "good_steps": self._good_steps}

    def _import_state(self, parameter: Tensor, key: str, value: Any) -> None:
        if self._stage == 0:
            super()._import_state(parameter, key, value)
            return
        if isinstance(value, Tensor):
            value = tensor_parallel.take_shard(parameter, value)
        alike = key != "step" and getattr(value, "shape", None) == self._shapes[parameter]
        if key not in self.optimizer.state[self._partitions()[0]]:
            self._create_state(key, value, alike)
        if alike and self._stage == 3:
            # DeepSpeed's setter of whole tensors fails where the ranks do not divide the size.
            size = parameter.ds_tensor.ds_numel  # type: ignore[attr-defined]
            padded = F.pad(value.flatten(), (0, size * self.mesh.data - value.numel()))
            local = padded.chunk(self.mesh.data)[self.mesh.data_rank]
            zero_state.safe_set_local_optimizer_state(parameter, local, key)
        elif alike:
            zero_state.safe_set_full_optimizer_state(parameter, value, key)

    def _create_state(self, key: str, value: Any, alike: bool) -> None:
        """Optimizers make their state in the first step, so a resumed one has none to fill."""
        for partition in self._partitions():
            if alike:
                own = torch.zeros_like(partition)
            elif isinstance(value, Tensor):
                own = self._placed_step(value, partition.device)
            else:
                own = value
            self.optimizer.state[partition][key] = own
        if self._stage < 3:
            self._zero._relink_hp_params_optimizer_state()

    def _import_loss_scale(self, scale: float, good_steps: int) -> None:
        super()._import_loss_scale(scale, good_steps)
        if self._scale is not None:
            self._good_steps = good_steps
            self._set_scale(scale)

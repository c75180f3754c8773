"""DeepSpeed's ZeRO, stages 0 to 3."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from torch import Tensor

from ....general_util.distributed.world import fairscale_groups
from ....general_util.errors import UserError, suggestion
from ....general_util.logger import get_child_logger
from ..base import Engine
from ..guards import check_weights_are_only_read
from ..inputs import EngineInputs
from ..losses import zeroed_gradients
from ..model.modules import batch_norms
from ..optimizer_state import is_torchs
from ..precision import Precision
from ..state import EngineState
from .config import deepspeed_config
from .fragments import ZeroOptimizer
from .order import GradientOrder, announce_layers
from .state import ZeroState

log = get_child_logger("deepspeed")
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # As in torch's GradScaler.


class _ZeroPrecision(Precision):
    """DeepSpeed enters autocast itself. From stage 1 on, the loss scale is managed here."""

    def __init__(self, name: str, engine: Any) -> None:
        self.name, self._engine, self.scaler = name, engine, engine.torch_autocast_z0_gradscaler
        self._own_scale: dict[str, Any] | None = None
        if name == "fp16" and engine.zero_optimization_stage() > 0:
            # ZeRO's own scaler for autocast clips before it unscales, and sees one partition only.
            engine.optimizer.torch_autocast_gradscaler = None
            self._set_scale(_FIRST_SCALE, 0)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_step(self) -> None:
        if self._own_scale:
            scale, applied = self._own_scale["scale"], self._engine.was_step_applied()
            good_steps = (self._own_scale["good_steps"] + 1) % _GROWTH_INTERVAL if applied else 0
            if good_steps == 0:
                scale *= 2 if applied else 0.5
            self._set_scale(scale, good_steps)

    def _set_scale(self, scale: float, good_steps: int) -> None:
        self._own_scale = {"scale": scale, "good_steps": good_steps}
        self._engine.optimizer.override_loss_scale(scale)

    def export_loss_scale(self) -> dict[str, Any] | None:
        return self._own_scale or super().export_loss_scale()

    def import_loss_scale(self, scale: float, good_steps: int) -> None:
        super().import_loss_scale(scale, good_steps)
        if self._own_scale:
            self._set_scale(scale, good_steps)


class _Partitioning(deepspeed.zero.Init):
    def _zero_init_param(self, param: Tensor) -> None:
        # DeepSpeed broadcasts into each parameter. In a mapped file, every rank would be left
        # with its own copy of those pages until the whole file is released.
        param.data = param.data.clone()
        super()._zero_init_param(param)


class ZeroEngine(Engine):
    def _wrap(self, inputs: EngineInputs) -> None:
        self._outer = ZeroOptimizer(self.optimizer)
        if self._stage == 3:
            if not is_torchs(self.optimizer):  # It may count its calls, and so gets one per step.
                self._config["zero_optimization"]["sub_group_size"] = 2**62
            # Only now, since an optimizer may group the parameters by their shapes. They go to the
            # device one at a time, where the whole model may not fit.
            _Partitioning(self._step, config_dict_or_path=self._config, dtype=torch.float32)
            for buffer in self._step.buffers():
                buffer.data = buffer.to(self.device)
        try:
            self._engine = deepspeed.initialize(
                model=self._step,
                optimizer=self._outer,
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
            advice = advice if advice.startswith("Did") else "Check its name."
            log.warning(f"DeepSpeed ignores the setting {key}. {advice}")
        self._forward = self._engine
        self._engine.clip_fp32_gradients = self._clip_at_stage_0
        self._engine.tput_timer.config.enabled = False  # It would wait for the device in each step.
        self.precision = self._precision = _ZeroPrecision(inputs.precision, self._engine)
        zero = self._engine.optimizer
        names: dict[Tensor, str] = {
            p: name for name, p in self._step.with_task().named_parameters()
        }
        if self._stage == 2:
            GradientOrder(zero, names, self._cut.norms_see_batch and bool(batch_norms(self._step)))
        if self._stage == 3:
            self.inference.release_parameters = self._engine.empty_partition_cache
            if self._roll_call:
                announce_layers(zero, self._step.with_task(), names, self._roll_call)
        if self._stage == 3 and not self.settings.engine.offload:
            # fp32 weights are their own master copy, so DeepSpeed's second one is dropped.
            masters, weights = zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat
            for master, own in zip(masters, weights, strict=True):
                master.data = own.data
        if self._stage > 0:
            self._outer.split(zero, self._stage, self.mesh.data_rank)

    def _make_state(self) -> EngineState:
        if self._stage == 0:
            return super()._make_state()
        state = ZeroState(self._step, self.optimizer, self.precision, self.world)
        state.stage, state.fragments = self._stage, self._outer.fragments
        return state

    def _place(self, inputs: EngineInputs) -> None:
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # DeepSpeed would set these off in every collective.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        self._stage = self.settings.engine.zero_stage
        self._config = deepspeed_config(self.settings, inputs.precision)
        self._split_and_recompute(inputs)
        if self._stage < 3:
            self._step.to(self.device)
        else:
            check_weights_are_only_read(self.model, inputs.trial(), self.world)

    @contextmanager
    def lending(self, in_eval_mode: bool) -> Iterator[None]:
        parameters = list(self.model.parameters()) if self._stage == 3 else []
        versions = [parameter._version for parameter in parameters]
        with super().lending(in_eval_mode), ExitStack() as stack:
            for parameter in self._trained if self._stage else ():
                stack.enter_context(parameter.register_post_accumulate_grad_hook(_refuse_gradient))
            yield
        if versions != [parameter._version for parameter in parameters]:
            raise UserError(
                "a callback changed a parameter, which ZeRO 3 would lose.\n"
                "Use engine.zero_stage=2 or engine=fsdp."
            )

    def _without_gradients(self, parameters: list[Tensor]) -> Any:
        return zeroed_gradients(parameters)  # ZeRO moves gradients away during the backward pass.

    def _backward(self, losses: Tensor, weight: float) -> None:
        self._engine.backward(losses.sum() * weight, scale_wrt_gas=False)

    def _leave_out(self, unused: list[Tensor]) -> None:
        self._outer.unused = set(unused)
        # Stage 1 reduces the gradients that a rank happens to have.
        for parameter in self._trained if self._stage == 1 else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _update(self) -> Tensor | None:
        # A callback may have changed the weights, of which ZeRO has a second copy.
        is_cheap = not self.settings.engine.offload
        if self._stage in (1, 2) and (is_cheap or self.settings.callbacks):
            self._engine.optimizer.refresh_fp32_params()
        self._engine.step()
        self._precision.after_step()
        if not self.settings.trainer.clip_grad_norm:
            return None
        norm = self._engine.get_global_grad_norm() if self._stage else self._stage_0_norm
        return torch.as_tensor(norm, device=self.device).float()

    def _clip_at_stage_0(self) -> None:
        """Replaces DeepSpeed's own clipping, which does not keep the norm."""
        self._stage_0_norm = self._clip()


def _refuse_gradient(_parameter: Tensor) -> None:
    raise UserError(
        "a callback called backward, and ZeRO would add that gradient to the next step's.\n"
        "Use torch.autograd.grad."
    )

"""DeepSpeed's ZeRO, stages 0 to 3."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from torch import Tensor

from ....data.batch import Batch
from ....general_util.distributed.world import fairscale_groups
from ....general_util.errors import UserError, suggestion
from ....general_util.logger import get_child_logger
from ...tasks.task import Sums
from ..base import Engine
from ..guards import check_weights_are_only_read
from ..inputs import EngineInputs
from ..model.modules import batch_norms
from ..model.writes import CallbacksUnderZero3
from ..optimizer_state import is_torchs
from ..precision import AUTOCAST_TYPES
from ..state import EngineState
from ..update import Update
from .config import deepspeed_config
from .fragments import ZeroOptimizer
from .half import HalfGathering
from .order import GradientOrder, announce_layers
from .state import ZeroState
from .update import ZeroPrecision, ZeroUpdate

log = get_child_logger("deepspeed")


class _Partitioning(deepspeed.zero.Init):
    def _zero_init_param(self, param: Tensor) -> None:
        # DeepSpeed broadcasts into each parameter. In a mapped file, every rank would be left
        # with its own copy of those pages until the whole file is released.
        param.data = param.data.clone()
        super()._zero_init_param(param)


class ZeroEngine(Engine):
    _half: HalfGathering | None = None

    def _wrap(self, inputs: EngineInputs) -> None:
        (update,) = self.updates
        self._outer = ZeroOptimizer(update.optimizer)
        if self._stage == 3:
            if not is_torchs(update.optimizer):  # It may count its calls, and so gets one per step.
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
        self._engine.tput_timer.config.enabled = False  # It would wait for the device in each step.
        zero = self._engine.optimizer
        names: dict[Tensor, str] = {
            p: name for name, p in self._step.with_task().named_parameters()
        }
        if self._stage == 2:
            GradientOrder(zero, names, self._cut.norms_see_batch and bool(batch_norms(self._step)))
        if self._stage == 3:
            self.inference.release_parameters = self._engine.empty_partition_cache
            if inputs.precision in AUTOCAST_TYPES:
                self._half = HalfGathering(self._step, zero, AUTOCAST_TYPES[inputs.precision])
            if self.gradient_use:
                self.gradient_use.takes_one_gradient = True
            if self._roll_call:
                announce_layers(zero, self._step.with_task(), names, self._roll_call)
        if self._stage == 3 and not self.settings.engine.offload:
            # fp32 weights are their own master copy, so DeepSpeed's second one is dropped.
            masters, weights = zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat
            for master, own in zip(masters, weights, strict=True):
                master.data = own.data
        if self._stage > 0:
            self._outer.split(zero, self._stage, self.mesh.data_rank)
        self.updates = [self._through_deepspeed(update, inputs.precision)]

    def _through_deepspeed(self, update: Update, precision: str) -> Update:
        # A callback may change the weights, of which ZeRO has a second copy.
        is_cheap = not self.settings.engine.offload
        refreshes = self._stage in (1, 2) and bool(is_cheap or self.settings.callbacks)
        shared: dict[str, Any] = vars(update) | {
            "precision": ZeroPrecision(precision, self._engine)
        }
        return ZeroUpdate(**shared, engine=self._engine, outer=self._outer, refreshes=refreshes)

    def _make_state(self) -> EngineState:
        if self._stage == 0:
            return super()._make_state()
        state = ZeroState(self._step, self.updates, self.world)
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
        guard = CallbacksUnderZero3(self.model.named_parameters() if self._stage == 3 else ())
        with super().lending(in_eval_mode), ExitStack() as stack:
            for parameter in self._trained if self._stage else ():
                stack.enter_context(parameter.register_post_accumulate_grad_hook(_refuse_gradient))
            with guard if self._stage == 3 else nullcontext():
                yield
        guard.refuse_changes()

    def _accumulate(self, batch: Batch) -> list[Sums]:
        with self._half.training() if self._half else nullcontext():
            return super()._accumulate(batch)

    def _backward(self, losses: Tensor, weight: float) -> None:
        self._engine.backward(losses.sum() * weight, scale_wrt_gas=False)


def _refuse_gradient(_parameter: Tensor) -> None:
    raise UserError(
        "a callback called backward, and ZeRO would add that gradient to the next step's.\n"
        "Use torch.autograd.grad."
    )

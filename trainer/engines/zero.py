"""DeepSpeed's ZeRO, stages 0 to 3."""

import difflib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from ...data.batch import Batch
from ...general_util.distributed.world import fairscale_groups
from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ...general_util.tensors import tensors_in
from ..config.deepspeed_file import OFFLOADS, OWNERS, checked_settings
from ..config.identity import flatten, is_within
from ..config.schema import Node, Settings
from ..tasks.task import Sums
from .base import Engine
from .collectives import CollectiveOrderCheck, shared_under_checkpointing
from .guards import CallbacksUnderZero3, try_for_writes
from .inputs import EngineInputs
from .modules import batch_norms, is_product, weights_for_half
from .optimizer_state import is_torchs
from .precision import AUTOCAST_TYPES
from .state import EngineState
from .zero_optimizer import ZeroOptimizer, ZeroPrecision, ZeroState, ZeroUpdate

log = get_child_logger("deepspeed")
_REPORTING_KEYS = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("flops_profiler", "comms_logger", "tensorboard", "wandb", "csv_monitor"),
)


class WatchedConfig(dict[str, Any]):
    """Notes which keys are asked for, since DeepSpeed passes over unknown ones in silence."""

    def __init__(self, content: Node) -> None:
        super().__init__(content)
        self.asked: set[str] = set()

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is get)

    def check_ignored_keys(self) -> None:
        """Only a comment, or a misspelt key for reporting, is known to leave the result alone."""
        for key in sorted(self.keys() - self.asked):
            meant = difflib.get_close_matches(key, sorted(self.asked), n=1)
            advice = f"Did you mean {meant[0]}?" if meant else "Remove it."
            is_comment = not key[:1].isalpha() or "comment" in key.lower()
            if not is_comment and not (meant and meant[0] in _REPORTING_KEYS):
                raise UserError(
                    f"DeepSpeed ignores the setting {key}, so the run would not do what it says.\n"
                    + advice
                )
            log.warning(f"DeepSpeed ignores the setting {key}. {advice}")


def deepspeed_config(settings: Settings, precision: str) -> WatchedConfig:
    engine = settings.engine
    zero: Node = {"stage": engine.zero_stage}
    # The default buckets of 500 million values would outweigh most models' whole state.
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2**23)
    if engine.zero_stage == 3:
        zero |= {"stage3_prefetch_bucket_size": 2**23, "stage3_max_reuse_distance": 2**24}
        zero |= {"sub_group_size": 2**24}
    if engine.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if engine.offload and engine.zero_stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    config: Node = {
        # anyrank cuts the batches, weighs the losses and says when to step.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": settings.trainer.clip_grad_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    if precision in ("bf16", "fp16"):
        config["torch_autocast"] = {
            "enabled": True,
            "dtype": "bfloat16" if precision == "bf16" else "float16",
            "lower_precision_safe_modules": [],
        }
    _add_users_settings(config, checked_settings(settings))
    return WatchedConfig(config)


def _add_users_settings(config: Node, theirs: Node) -> None:
    ours, zero = flatten(config), config["zero_optimization"]
    unused = [name for name in OFFLOADS if f"{name}.device" not in ours]
    replaced: dict[str, list[str]] = {}
    for key, value in theirs.items():
        owner = next((OWNERS[name] for name in OWNERS if is_within(key, name)), None)
        owner = "engine.offload" if is_within(key, *unused) else owner
        if key == "zero_optimization.overlap_comm" and value and zero["stage"] < 2:
            owner = "gradient accumulation"  # Below stage 2, DeepSpeed cannot combine the two.
        if owner is None:
            # Stage 3's keys have a second spelling, and DeepSpeed refuses to get both.
            zero.pop(key.replace("zero_optimization.", "stage3_"), None)
            _put(config, key, value)
        elif ours.get(key, "none") != value:
            replaced.setdefault(owner, []).append(f"{key}={json.dumps(value)}")
    for owner, values in replaced.items():
        log.info(f"anyrank's {owner} takes the place of DeepSpeed's {', '.join(values)}.")


def _put(config: Node, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
        if not isinstance(config, dict):
            raise UserError(f"DeepSpeed's {parent} is a single value.\nRemove {key}.")
    if isinstance(config.get(name), dict):
        raise UserError(f"DeepSpeed's {key} must be a JSON object, not {value!r}.\nChange it.")
    config[name] = value


class HalfGathering:
    """ZeRO 3 in half precision: half the bytes are gathered, and no copy outlasts its layer."""

    def __init__(self, model: nn.Module, zero: Any, dtype: torch.dtype) -> None:
        self._dtype, self._is_training = dtype, False
        # The smallest parameters stay whole in any case, and evaluation would find them rounded.
        places = [(m, n) for m, n in weights_for_half(model) if not getattr(m, n).ds_persist]
        self._parameters = {getattr(module, name) for module, name in places}
        zero.get_param_comm_dtype = lambda _: torch.float32  # That of the gradients.
        for module, name in places:
            # DeepSpeed's own linear function keeps no copy. A stored type is a class's property.
            is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
            keeps_copy = is_known and is_product(module) and not isinstance(module, nn.Linear)
            if keeps_copy and name == "weight" and not hasattr(type(module), name):
                module.register_forward_pre_hook(self._round_weight)
                module.register_forward_hook(self._free_weight, prepend=True, always_call=True)

    @contextmanager
    def training(self) -> Iterator[None]:
        was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would hold each weight's copy to the end.
        self._is_training = True
        for parameter in self._parameters:
            parameter.comm_dtype = self._dtype
        try:
            yield
        finally:
            for parameter in self._parameters:
                del parameter.comm_dtype
            self._is_training = False
            torch.set_autocast_cache_enabled(was_cached)

    def _round_weight(self, module: Any, _inputs: Any) -> None:
        is_recomputed = torch._C._current_graph_task_id() != -1
        is_rounded = torch.is_autocast_enabled(module.weight.device.type)
        if self._is_training and is_rounded and not is_recomputed:
            vars(module)["weight"] = module.weight.to(self._dtype)

    def _free_weight(self, module: Any, _inputs: Any, outputs: Any) -> None:
        """Autograd holds the copy, whose memory comes back when ZeRO has gathered the weight."""
        if (rounded := vars(module).pop("weight", None)) is None:
            return
        storage, values = rounded.untyped_storage(), rounded.data
        nbytes = storage.nbytes()

        def refill(_gradient: Tensor) -> None:
            if not storage.nbytes():
                storage.resize_(nbytes)
                values.copy_(module.weight.data)

        for output in tensors_in(outputs):
            if output.requires_grad:
                output.register_hook(refill)
        storage.resize_(0)


class GradientOrder:
    """Stage 2 reduces gradients as they arrive. This gives them one order on all ranks."""

    def __init__(self, zero: Any, names: dict[Tensor, str], waits_for_all: bool) -> None:
        """`waits_for_all` is for a backward pass that has blocking collectives of its own."""
        groups = {p: number for number, group in enumerate(zero.bit16_groups) for p in group}
        self._order = [(p, groups[p]) for p in reversed(names) if p in groups]
        self._places = {parameter: place for place, (parameter, _) in enumerate(self._order)}
        self._names, self._waits_for_all = names, waits_for_all
        self._next = 0
        self._process: Callable[[Tensor, int], None] = zero.process_gradients
        self._epilogue = zero.overlapping_partition_gradients_reduce_epilogue
        zero.process_gradients = self._arrived
        zero.overlapping_partition_gradients_reduce_epilogue = self._finish

    def _arrived(self, parameter: Tensor, _group: int) -> None:
        if self._places[parameter] < self._next:
            raise shared_under_checkpointing(self._names[parameter])
        while not self._waits_for_all and self._next < len(self._order):
            if self._order[self._next][0].grad is None:
                return
            self._release()

    def _release(self) -> None:
        self._next += 1
        self._process(*self._order[self._next - 1])

    def _finish(self) -> None:
        for parameter, _ in self._order[self._next :]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._release()
        self._next = 0
        self._epilogue()


def announce_layers(
    zero: Any, model: nn.Module, names: dict[Tensor, str], check: CollectiveOrderCheck
) -> None:
    """Stage 3 gathers in each layer's call, and reduces each gradient as it arrives."""
    layers = {module: name for name, module in model.named_modules() if name}
    coordinator = zero.parameter_offload.get_param_coordinator()
    prologue, reduce = coordinator.trace_prologue, zero.reduce_ready_partitions_and_remove_grads

    def before_gathering(module: nn.Module) -> None:
        check.announce(layers.get(module, "the model"))
        prologue(module)

    def before_reducing(parameter: Tensor) -> None:
        check.announce(f"for the gradient of {names[parameter]}")
        reduce(parameter)

    coordinator.trace_prologue = before_gathering
    zero.reduce_ready_partitions_and_remove_grads = before_reducing


class _Partitioning(deepspeed.zero.Init):
    def _zero_init_param(self, param: Tensor) -> None:
        # DeepSpeed broadcasts into each parameter. In a mapped file, every rank would be left
        # with its own copy of those pages until the whole file is released.
        param.data = param.data.clone()
        super()._zero_init_param(param)


class ZeroEngine(Engine):
    _half: HalfGathering | None = None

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
            self._has_unchecked_weights = not try_for_writes(self.model, inputs.trial(), self.world)

    def _wrap(self, inputs: EngineInputs) -> EngineState:
        (update,), stage = self.updates, self._stage
        outer = ZeroOptimizer(update.optimizer)
        self._start_deepspeed(outer)
        zero = self._engine.optimizer
        names: dict[Tensor, str] = {p: n for n, p in self._step.with_task().named_parameters()}
        if stage == 2:
            GradientOrder(zero, names, self._cut.norms_see_batch and bool(batch_norms(self._step)))
        if stage == 3:
            self._adapt_stage_3(zero, names, inputs.precision)
        if stage > 0:
            outer.split(zero, stage, self.mesh.data_rank)
        # A callback may change the weights, of which ZeRO has a second copy.
        is_cheap = not self.settings.engine.offload
        refreshes = stage in (1, 2) and bool(is_cheap or self.settings.callbacks)
        precision = ZeroPrecision(inputs.precision, self._engine)
        fields: dict[str, Any] = vars(update) | {"precision": precision}
        self.updates = [ZeroUpdate(**fields, engine=self._engine, outer=outer, refreshes=refreshes)]
        if stage == 0:
            return super()._wrap(inputs)
        state = ZeroState(self._step, self.updates, self.world)
        state.stage, state.fragments = stage, outer.fragments
        return state

    def _start_deepspeed(self, outer: ZeroOptimizer) -> None:
        if self._stage == 3:
            if not is_torchs(outer.inner):  # It may count its calls, and so gets one per step.
                self._config["zero_optimization"]["sub_group_size"] = 2**62
            # Only now, since an optimizer may group the parameters by their shapes. They go to the
            # device one at a time, where the whole model may not fit.
            _Partitioning(self._step, config_dict_or_path=self._config, dtype=torch.float32)
            for buffer in self._step.buffers():
                buffer.data = buffer.to(self.device)
        try:
            self._engine = deepspeed.initialize(
                model=self._step,
                optimizer=outer,
                config=self._config,
                mpu=fairscale_groups(),
                dist_init_required=False,
            )[0]
        except (ValueError, AssertionError) as error:
            if self.settings.engine.config or self.settings.engine.config_file:
                raise UserError(f"DeepSpeed refuses its settings: {error}") from error
            raise
        self._config.check_ignored_keys()
        self._forward = self._engine
        self._engine.tput_timer.config.enabled = False  # It would wait for the device in each step.

    def _adapt_stage_3(self, zero: Any, names: dict[Tensor, str], precision: str) -> None:
        self.inference.release_parameters = self._engine.empty_partition_cache
        if precision in AUTOCAST_TYPES:
            self._half = HalfGathering(self._step, zero, AUTOCAST_TYPES[precision])
        if self.gradient_use:
            self.gradient_use.takes_one_gradient = True
        if self._order_check:
            announce_layers(zero, self._step.with_task(), names, self._order_check)
        if not self.settings.engine.offload:
            # fp32 weights are their own master copy, so DeepSpeed's second one is dropped.
            masters, weights = zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat
            for master, weight in zip(masters, weights, strict=True):
                master.data = weight.data

    @contextmanager
    def running_callbacks(self, in_eval_mode: bool) -> Iterator[None]:
        guard = CallbacksUnderZero3(self.model.named_parameters() if self._stage == 3 else ())
        with super().running_callbacks(in_eval_mode), ExitStack() as stack:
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

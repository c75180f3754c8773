"""DeepSpeed's ZeRO, stages 0 to 3: its config, its optimizer and state, and the engine."""

import difflib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...data.batch import Batch
from ...general_util import UserError, log, replaced
from ...general_util.distributed.world import World, fairscale_groups
from ...general_util.tensors import cpu_copy
from ..config import Node, Settings, flatten, is_within
from ..config.deepspeed_file import OFFLOADS, OWNERS, checked_settings
from ..optim.groups import start_late_momentum
from ..runs.weights import Entry
from . import tensor_parallel
from .base import Engine, Wrapper, call_first
from .collectives import CollectiveOrderCheck, GradientUse, gathered, shared_under_checkpointing
from .guards import refusing_placeholders, refusing_writes
from .inputs import EngineInputs
from .losses import zeroed_gradients
from .modules import batch_norms, is_product, recomputed, weights_for_half
from .state import EngineState
from .task_step import AUTOCAST_TYPES, TaskStep
from .update import Update, is_torchs

_GROWTH_INTERVAL = 2000  # As in torch's GradScaler.
_LOST_WRITE = (
    "a callback changes the parameter {}, which ZeRO 3 would lose.\n"
    "Use engine.zero_stage=2 or engine=fsdp."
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
        """Only a comment is known to leave the result alone."""
        for key in sorted(self.keys() - self.asked):
            if key[:1].isalpha() and "comment" not in key.lower():
                meant = difflib.get_close_matches(key, sorted(self.asked), n=1)
                raise UserError(
                    f"DeepSpeed ignores the setting {key}, so the run would not do what it says.\n"
                    + (f"Did you mean {meant[0]}?" if meant else "Remove it.")
                )


def deepspeed_config(settings: Settings, precision: str) -> WatchedConfig:
    engine = settings.engine
    zero: Node = {
        "stage": engine.zero_stage,
        # The default buckets of 500 million values would outweigh most models' whole state.
        **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2**23),
        "stage3_prefetch_bucket_size": 2**23,
        "stage3_max_reuse_distance": 2**24,
        "sub_group_size": 2**24,
    }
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
    for key, value in theirs.items():
        owner = next((OWNERS[name] for name in OWNERS if is_within(key, name)), None)
        owner = "engine.offload" if is_within(key, *unused) else owner
        if key == "zero_optimization.overlap_comm" and value and zero["stage"] < 2:
            owner = "gradient accumulation"  # Below stage 2, DeepSpeed cannot combine the two.
        if owner is None:
            # Stage 3's keys have a second spelling, and DeepSpeed refuses to get both.
            zero.pop(key.replace("zero_optimization.", "stage3_"), None)
            *parents, name = key.split(".")
            node = reduce(lambda node, parent: node.setdefault(parent, {}), parents, config)
            if isinstance(node.get(name), dict):
                raise UserError(f"DeepSpeed's {key} must be a JSON object.\nChange {value!r}.")
            node[name] = value
        elif ours.get(key, "none") != value:
            log.info(f"anyrank's {owner} takes the place of DeepSpeed's {key}={json.dumps(value)}.")


def gather_in_half(model: nn.Module, zero: Any, dtype: torch.dtype) -> Wrapper:
    """For stage 3's steps: half the bytes are gathered, and no copy outlasts its layer."""
    zero.get_param_comm_dtype = lambda _: torch.float32  # That of the gradients.
    # The smallest parameters stay whole in any case, and evaluation would find them rounded.
    places = [(m, name) for m, name in weights_for_half(model) if not getattr(m, name).ds_persist]
    parameters = {getattr(module, name) for module, name in places}
    for module, name in places:
        # Autograd would hold the rounded weight, but for DeepSpeed's own linear function.
        if name == "weight" and is_product(module) and not isinstance(module, nn.Linear):
            module.forward = partial(recomputed, module.forward, module)

    @contextmanager
    def training(_batch: Batch) -> Iterator[None]:
        with ExitStack() as undoing:
            undoing.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # It would hold each weight's copy to the end.
            for parameter in parameters:
                parameter.comm_dtype = dtype
                undoing.callback(delattr, parameter, "comm_dtype")
            yield

    return training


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
            self._next += 1
            self._process(*self._order[self._next - 1])

    def _finish(self) -> None:
        for parameter, group in self._order[self._next :]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._process(parameter, group)
        self._next = 0
        self._epilogue()


def announce_layers(
    zero: Any, model: nn.Module, names: dict[Tensor, str], check: CollectiveOrderCheck
) -> None:
    """Stage 3 gathers in each layer's call, and reduces each gradient as it arrives."""
    layers = {module: name for name, module in model.named_modules() if name}

    def before_gathering(module: nn.Module) -> None:
        check.announce(layers.get(module, "the model"))

    def before_reducing(parameter: Tensor) -> None:
        check.announce(f"for the gradient of {names[parameter]}")

    call_first(before_gathering, zero.parameter_offload.get_param_coordinator(), "trace_prologue")
    call_first(before_reducing, zero, "reduce_ready_partitions_and_remove_grads")


class Fragment(NamedTuple):
    """The part of one parameter that this rank updates."""

    values: nn.Parameter
    """A view of the partition."""
    in_partition: int
    in_parameter: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.flatten().narrow(0, self.in_parameter, len(self.values))


def _shape_of(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)  # Stage 3 empties the parameter.


class ZeroOptimizer(torch.optim.Optimizer):
    """What DeepSpeed gets. It replaces this one's parameters by its partitions, from stage 1 on.

    The user's optimizer steps on each parameter's piece of those. On a whole partition, it could
    neither leave out a parameter that got no gradient, nor count the steps of each.
    """

    def __init__(self, inner: torch.optim.Optimizer, stage: int) -> None:
        groups = [{"params": list(g["params"]), "lr": g["lr"]} for g in inner.param_groups]
        super().__init__(groups, {})
        self.inner, self.stage, self.unused = inner, stage, set[Tensor]()
        self.fragments: dict[Tensor, Fragment] = {}
        self._by_partition: dict[Tensor, list[Tensor]] = {}
        self._group_of = {p: group for group in inner.param_groups for p in group["params"]}

    def split(self, zero: Any, data_rank: int) -> None:
        """Hand the inner optimizer the fragments in place of the parameters."""
        if self.stage == 3:
            partitions = zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
        else:
            partitions = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True)
        for partition, parameters in partitions:
            offset = 0
            for parameter in parameters:
                if self.stage == 3:  # An equal slice of each, padded at the end.
                    size = parameter.partition_numel()
                    places = offset, min(size * data_rank, parameter.ds_numel)
                    offset, size = offset + size, min(size, parameter.ds_numel - places[1])
                elif mapping := parameter._hp_mapping:
                    places = mapping.hp_fragment_address.start, mapping.lp_fragment_address.start
                    size = mapping.hp_fragment_address.numel
                else:
                    size = 0
                if size:
                    values = nn.Parameter(partition.detach().narrow(0, places[0], size))
                    self.fragments[parameter] = Fragment(values, *places)
                    self._by_partition.setdefault(partition, []).append(parameter)
        for parameter in self._group_of:  # Adagrad, for one, has state from the start.
            for key, value in self.inner.state.pop(parameter, {}).items():
                self.set_state(parameter, key, value)
        for group in self.inner.param_groups:
            group["params"][:] = [
                self.fragments[p].values for p in group["params"] if p in self.fragments
            ]

    def set_state(self, parameter: Tensor, key: str, value: Any) -> None:
        """Keep this rank's part of an entry of the whole parameter's state."""
        if fragment := self.fragments.get(parameter):
            if isinstance(value, Tensor) and key != "step":
                value = fragment.of(value) if value.shape == _shape_of(parameter) else value
                value = value.to(fragment.values.device, copy=True)
            self.inner.state[fragment.values][key] = value

    def step(self, closure: Any = None) -> Any:
        if self.stage == 0:
            for parameter in self.unused:
                parameter.grad = None
            start_late_momentum(self.inner, len(self._group_of))
            self.inner.step()
        # DeepSpeed offers one partition at a time.
        for partition in (p for group in self.param_groups for p in group["params"]):
            if partition.grad is not None and partition in self._by_partition:
                self._step_on(self._by_partition[partition], partition.grad)

    def _step_on(self, parameters: list[Tensor], gradient: Tensor) -> None:
        used = [self.fragments[p] for p in parameters if p not in self.unused]
        for values, start, _ in used:
            values.grad = gradient.narrow(0, start, len(values))
        # Only that group, since some optimizers count their steps in each.
        with replaced(self.inner, "param_groups", [self._group_of[parameters[0]]]):
            start_late_momentum(self.inner, len(self.fragments))
            self.inner.step()
        for fragment in used:
            fragment.values.grad = None


class ZeroUpdate(Update):
    def __init__(self, plain: Update, engine: Any, outer: ZeroOptimizer, refreshes: bool) -> None:
        """If it `refreshes`, ZeRO's copy of the weights is taken from the model in each step."""
        vars(self).update(vars(plain))
        self.engine, self.outer, self.refreshes = engine, outer, refreshes
        if outer.stage == 0:
            engine.torch_autocast_z0_gradscaler = self.precision.scaler
        else:  # ZeRO's own scaler clips before it unscales, and sees one partition only.
            engine.optimizer.torch_autocast_gradscaler = None
        engine.clip_fp32_gradients = self._clip_at_stage_0

    def without_gradients(self, waiting: list[Tensor]) -> Any:
        return zeroed_gradients(waiting)  # ZeRO moves gradients away during the backward pass.

    def leave_out(self, unused: list[Tensor]) -> None:
        self.outer.unused = set(unused)
        # Stage 1 reduces the gradients that a rank happens to have.
        for parameter in self.parameters if self.outer.stage == 1 else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def apply(self) -> Tensor | None:
        if self.refreshes:
            self.engine.optimizer.refresh_fp32_params()
        self.engine.step()
        if self.outer.stage and (scaler := self.precision.export_loss_scale()):
            is_applied = self.engine.was_step_applied()
            good_steps = (scaler["good_steps"] + 1) % _GROWTH_INTERVAL if is_applied else 0
            factor = 2 if is_applied else 0.5
            self.precision.import_loss_scale(
                scaler["scale"] * (1 if good_steps else factor), good_steps
            )
        if not self.plan.max_norm:
            return None
        norm = self.engine.get_global_grad_norm() if self.outer.stage else self._stage_0_norm
        return torch.as_tensor(norm, device=self.world.device).float()

    def _clip_at_stage_0(self) -> None:
        """Replaces DeepSpeed's own clipping, which does not keep the norm."""
        self._stage_0_norm = self.clip(is_watched=False)


class ZeroState(EngineState):
    """Joins the fragments by parameter, since DeepSpeed's checkpoints are tied to a rank count."""

    def __init__(self, step: TaskStep, updates: list[Any], world: World) -> None:
        super().__init__(step, updates, world)
        self._outer = outer = updates[0].outer
        self.optimizer, self.stage, self.fragments = outer.inner, outer.stage, outer.fragments

    def _whole(self, parameter: Any, local: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._whole(parameter, local)
        if local is parameter:
            with deepspeed.zero.GatheredParameters([parameter]):
                return parameter.detach().clone()
        slices = gathered(local.to(self.world.device), None)
        return torch.cat(slices)[: parameter.ds_numel].view(parameter.ds_shape)

    def _export_by_parameter(self) -> Iterator[Entry]:
        # A rank without a fragment does not know what the optimizer keeps. A type marks what is
        # kept for each element.
        local, states = {}, {}
        for name, parameter in self.parameters.items():
            if fragment := self.fragments.get(parameter):
                states[name] = self.optimizer.state.get(fragment.values, {})
                for key, value in states[name].items():
                    is_elementwise = getattr(value, "shape", None) == fragment.values.shape
                    local[name, key] = value.dtype if is_elementwise else cpu_copy(value)
        known = dict(item for of_rank in self.world.gather(local) for item in of_rank.items())
        for (name, key), value in known.items():
            if isinstance(value, torch.dtype):
                parameter = self.parameters[name]
                whole = torch.zeros(_shape_of(parameter), dtype=value, device=self.world.device)
                if key in states.get(name, ()):
                    self.fragments[parameter].of(whole).copy_(states[name][key])
                dist.all_reduce(whole, group=self.world.data_group)
                value = tensor_parallel.gather(parameter, whole)
            yield f"optimizer/{name}/{key}", value

    def _import_state(self, optimizer: Any, parameter: Tensor, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key == "step" and parameter in self.fragments:
            value = self._placed_step(value, optimizer, self.fragments[parameter].values)
        elif isinstance(value, Tensor) and value.dim():
            value = tensor_parallel.take_shard(parameter, value)
        self._outer.set_state(parameter, key, value)

    @torch.no_grad()
    def _assign(self, parameter: Tensor, whole: Tensor) -> None:
        super()._assign(parameter, whole)
        if fragment := self.fragments.get(parameter):
            fragment.values.copy_(fragment.of(whole))

    def held(self, parameter: Any) -> Tensor:
        return (parameter.ds_tensor if self.stage == 3 else parameter).detach()

    def _shard(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._shard(parameter, whole)
        mesh, held = self.world.mesh, self.held(parameter)
        padded = nn.functional.pad(whole.flatten(), (0, held.numel() * mesh.data - whole.numel()))
        return padded.chunk(mesh.data)[mesh.data_rank].to(held, copy=True)


class _Partitioning(deepspeed.zero.Init):
    def _zero_init_param(self, param: Tensor) -> None:
        # DeepSpeed broadcasts into each parameter. In a mapped file, every rank would be left
        # with its own copy of those pages until the whole file is released.
        param.data = param.data.clone()
        super()._zero_init_param(param)


class ZeroEngine(Engine):
    _around_passes: Any = nullcontext()

    def _place(self, inputs: EngineInputs) -> None:
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # DeepSpeed would set these off in every collective.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        self._stage = self.settings.engine.zero_stage
        self._config = deepspeed_config(self.settings, inputs.precision)
        self._split_and_recompute(inputs)
        if self._stage < 3:
            self._step.to(self.device)

    def _wrap(self, trained: dict[str, nn.Parameter]) -> EngineState:
        (update,), stage = self.updates, self._stage
        self.gradient_use = GradientUse(trained, self.world)
        self.gradient_use.takes_one_gradient = stage == 3
        outer = ZeroOptimizer(update.optimizer, stage)
        self._start_deepspeed(outer)
        zero = self._engine.optimizer
        names: dict[Tensor, str] = {p: n for n, p in self._step.with_task().named_parameters()}
        if stage == 2:
            GradientOrder(zero, names, self._cut.norms_see_batch and bool(batch_norms(self._step)))
        if stage == 3:
            self._adapt_stage_3(zero, names, self._inputs.precision)
        if stage > 0:
            outer.split(zero, self.mesh.data_rank)
        # A callback may change the weights, of which ZeRO has a second copy.
        is_cheap = not self.settings.engine.offload
        refreshes = stage in (1, 2) and bool(is_cheap or self.settings.callbacks)
        self.updates = [ZeroUpdate(update, self._engine, outer, refreshes)]
        return (ZeroState if stage else EngineState)(self._step, self.updates, self.world)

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
            self._step_wrappers.append(gather_in_half(self._step, zero, AUTOCAST_TYPES[precision]))
        if not self._is_built_in:
            # DeepSpeed gathers what code asks for by name, but not what `parameters()` gives it.
            self._around_passes = refusing_placeholders(self.model)
            self.watchers.append(lambda *_: self._around_passes)
        if self._order_check:
            announce_layers(zero, self._step.with_task(), names, self._order_check)
        if not self.settings.engine.offload:
            # fp32 weights are their own master copy, so DeepSpeed's second one is dropped.
            masters, weights = zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat
            for master, weight in zip(masters, weights, strict=True):
                master.data = weight.data

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating(), self._around_passes:
            yield

    @contextmanager
    def running_callbacks(self, in_eval_mode: bool) -> Iterator[None]:
        with super().running_callbacks(in_eval_mode), ExitStack() as stack:
            for parameter in self._trained if self._stage else ():
                stack.enter_context(parameter.register_post_accumulate_grad_hook(_refuse_gradient))
            if self._stage == 3:
                stack.enter_context(refusing_writes(self.model, _LOST_WRITE))
                stack.enter_context(refusing_placeholders(self.model))
            yield

    def _backward(self, terms: Tensor, weight: float) -> None:
        if self._stage and (scaler := self.update.precision.scaler):
            self._engine.optimizer.override_loss_scale(scaler.get_scale())
        self._engine.backward(terms.sum() * weight, scale_wrt_gas=False)


def _refuse_gradient(_parameter: Tensor) -> None:
    raise UserError(
        "a callback called backward, and ZeRO would add that gradient to the next step's.\n"
        "Use torch.autograd.grad."
    )

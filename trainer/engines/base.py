"""The training step that all engines share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util import UserError, replaced
from ...general_util.errors import raise_if_out_of_memory
from ...general_util.seeding import Stream, derive, generators_in
from ...general_util.user_code import is_users_module
from ..config import Settings
from ..tasks.task import Sums, copy_of, in_phase
from . import guards, losses, modules, tensor_parallel
from .batch_norm import BatchNorms
from .collectives import CollectiveOrderCheck, GradientUse
from .cut_check import CutCheck
from .forward_state import ForwardState, Handover, Rehearsal
from .inputs import EngineInputs
from .state import EngineState, SavedState, WeightAverage
from .task_step import AUTOCAST_TYPES, Inference, Precision, StepCall, StoredTypes, TaskStep
from .update import Update, training_only

Wrapper = Callable[..., AbstractContextManager[Any]]

_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
_NOTHING = nullcontext()
_UPDATE = 2**62 + 1  # Takes a micro-batch's number in the seed, and is no micro-batch's.
_PHASE = 2**62  # Takes a step's place in the seed, and is no step.


class Engine:
    """Every method is collective. Subclasses place the model, and change the steps that differ."""

    gradient_use: GradientUse | None = None
    """For an engine that gives an unused parameter a gradient of zeros."""
    _order_check: CollectiveOrderCheck | None = None
    _has_updated = False

    def __init__(self, inputs: EngineInputs) -> None:
        self.model, self.task, self.settings = inputs.model, inputs.task, inputs.settings
        self.world, self.mesh, self.device = inputs.world, inputs.world.mesh, inputs.world.device
        self._inputs, self._cut, self.traits = inputs, inputs.cut, inputs.traits
        self.reports = self.mesh.tensor_rank == 0 and self.mesh.is_last_stage
        """Of the ranks that hold one sample's outputs, only one counts it."""
        self.loss_factor = self.mesh.data
        """Undoes the averaging of gradients over the data ranks."""
        self.watchers: list[Wrapper] = []
        """Surround each forward pass of training. They get the step's number and the `StepCall`."""
        self._step_wrappers: list[Wrapper] = []
        """Surround all passes over a batch. They get the batch."""
        self._is_built_in = _is_built_in(self.model, self.settings)
        self._set_up_model(inputs)
        named, with_task = self._step.trained_parameters(), self._step.with_task()
        self._trained = list(named.values())
        self._flags = [(name, p, p.requires_grad) for name, p in with_task.named_parameters()]
        self.updates = [Update(plan, named, inputs.precision, self.world) for plan in inputs.plans]
        """One for each phase. Each makes its passes over a step's batch."""
        self.state = self._wrap(named)
        self.update = self.updates[0]
        """That of the phase whose turn it is."""
        self._set_up_cutting(inputs)
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        self._choose_wrappers()
        decay, release = self.settings.trainer.ema, self.inference.release_parameters
        self.average = WeightAverage(self.state, decay, release) if decay else None
        is_checked = not self._is_built_in or bool(self.settings.callbacks)
        self.saved = SavedState(inputs, self._rehearsal, self.updates, is_checked)
        """What a checkpoint holds besides `state`."""

    def _set_up_model(self, inputs: EngineInputs) -> None:
        step = self._step = TaskStep(self.model, self.task, inputs.task_parts)
        guards.check_model_fits(step.with_task(), inputs)
        self._forward: Callable[[StepCall], Any] = step.forward
        precision = Precision(self.settings.trainer.eval_precision, self.device)
        self.inference = Inference(step, step, precision)
        is_sharded, timeout_s = self.traits.shards_weights, self.settings.dist.timeout_s
        if self.mesh.data > 1 and (is_sharded or self._cut.norms_see_batch):
            self._order_check = CollectiveOrderCheck(self.world, timeout_s, is_sharded)
        self._place(inputs)
        if self._order_check and is_sharded:
            self.inference.order_check = self._order_check
            modules.generate_together(self.model)
        if mode := self.settings.trainer.compile:
            step.callables["training"] = torch.compile(
                self.model, mode=None if mode is True else mode
            )
        inputs.task_parts.to(self.device)
        if inputs.stored_types:
            step.stored_types = StoredTypes(step.with_task(), inputs.stored_types, self.model)
        self._modules = list(step.modules())  # Walking the tree is too slow for each step.

    def _set_up_cutting(self, inputs: EngineInputs) -> None:
        """What keeps the plain loop's result when a batch is cut, and the checks of that."""
        self._norms = BatchNorms(self._step.with_task(), inputs, self._order_check)
        self._rehearsal = Rehearsal(inputs, self.inference, self.seed, self._norms)
        self.forward_state = ForwardState(inputs, self._rehearsal)
        self._handover = Handover(self.forward_state, self.updates, self.watchers)
        # Built-in models and tasks are checked by the tests, on any data that is not padded.
        is_tested = self._is_built_in and not (self.settings.data.collate or {}).get("_target_")
        self._cut_checks = {
            update: CutCheck(self.forward_state, update.plan)
            for update in self.updates
            if self._cut.may_cut and not is_tested
        }
        # Without a cut they are saved instead, and run on as in the plain loop.
        holders = self._rehearsal.holders.values() if self._cut.may_cut else ()
        self._generators = generators_in(*holders)

    def _choose_wrappers(self) -> None:
        """Only those that this run needs, since each would slow a small model's step down."""
        has_state = self._cut.may_cut or self.mesh.data > 1 or self.settings.trainer.bitwise
        self._around_part: Wrapper = self.forward_state.micro_batch if has_state else nullcontext
        if has_state:
            self._step_wrappers.insert(0, self.forward_state.step)
        if self._norms.has_work:
            self._step_wrappers.append(self._norms.step)
        if self._step.stored_types:  # The backward pass may run layers again.
            self._step_wrappers.append(lambda _: self._step.in_stored_types())
        if self._inputs.precision in AUTOCAST_TYPES:
            self.watchers.append(lambda *_: self.update.precision.autocast())
        if self._order_check:
            self.watchers.append(self._checking_calls)

    def _place(self, inputs: EngineInputs) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(inputs)
        self._step.to(self.device)

    def _wrap(self, trained: dict[str, nn.Parameter]) -> EngineState:
        """Do what needs the optimizers, and return the engine's state."""
        return EngineState(self._step, self.updates, self.world)

    def _split_and_recompute(self, inputs: EngineInputs) -> None:
        if self.mesh.tensor > 1:
            plan = self.settings.tensor_plan
            tensor_parallel.apply_plan(self.model, plan, self.world, inputs.trial)
        wanted = self.settings.trainer.activation_checkpointing and self.mesh.pipeline == 1
        self._step.recomputes = wanted
        if wanted and not modules.recompute_activations(self.model):
            raise UserError(
                "trainer.activation_checkpointing finds no nn.Sequential or nn.ModuleList in this "
                "model.\nPut its layers in one, or leave the option out."
            )

    @property
    def base_rate(self) -> float:
        """The rate that the log shows, before the schedule's factor."""
        settings, rates = self.settings, self.updates[0].rates
        node = (settings.phases and settings.phases[0].optimizer) or settings.optimizer
        if settings.param_groups and "lr" in node:
            return float(node["lr"]) * (rates.base[0] / rates.initial[0] if rates.initial[0] else 1)
        return rates.base[0]

    def train_step(self, batch: Batch, lr_scale: float) -> list[Sums]:
        """One optimizer step. Returns the sums of the micro-batches that this rank counts."""
        position, sums = self.task.position, []
        position.step, position.epoch = batch.step, batch.epoch + 1
        for update in self.updates if self.update.plan.make_schedule else ():
            update.rates.move_to(batch.step)
        if batch.step + 1 not in (self.settings.trainer.skip_steps or ()):
            if not self._has_updated:
                self._before_first_step(batch)
            sums = (self._run_phases if self.update.plan.phase else self._run)(batch, lr_scale)
            if not self._has_updated:
                self._has_updated = True
                self.saved.check()
            if self.mesh.tensor > 1:
                tensor_parallel.share_unsplit(self._trained)
            if self.average:
                self.average.update()
        position.step = batch.step + 1
        return sums if self.reports else []

    def _before_first_step(self, batch: Batch) -> None:
        if self.traits.shards_weights and not self._is_built_in:
            watching = guards.refusing_writes(
                self._step.with_task(),
                "the forward pass changes the parameter {}, which ZeRO 3 and FSDP would lose.\n"
                "Use engine=ddp, or start from initialised weights with init_from.",
            )
            # A step that needs gradients fails here, but only after it has called the model.
            with self._rehearsal.trying(), torch.no_grad(), suppress(RuntimeError), watching:
                self.seed(batch.step, 0)
                self._rehearsal.run_local(batch.parts[0])
        if self.saved.resume_check:
            self.saved.resume_check.begin_training(batch)

    def _run_phases(self, batch: Batch, lr_scale: float) -> list[Sums]:
        sums: list[Sums] = []
        self._check_trained_set()
        try:
            self._handover.before_step(batch)
        except RuntimeError as error:
            raise_if_out_of_memory(error, "training", min(self._cut.micro_batch_size, batch.size))
            raise
        for number, update in enumerate(self.updates):
            self.update, plan = update, update.plan
            for repeat in range(0 if batch.step % plan.every else plan.repeat):
                self.inference.release_parameters()  # Gathered copies have their own flags.
                with (
                    replaced(self, "_model_key", derive(self._model_key, _PHASE, number, repeat)),
                    replaced(self._step, "phase", plan.phase),
                    training_only(update.parameters, self._trained),
                ):
                    of_turn = self._run(_copy_of(batch), lr_scale, checks_cut=repeat == 0)
                sums += [in_phase(str(plan.phase), of_part) for of_part in of_turn]
        return sums

    def _run(self, batch: Batch, lr_scale: float, checks_cut: bool = True) -> list[Sums]:
        """The present update's passes and its optimizer's step."""
        update = self.update
        if check := checks_cut and self._cut_checks.get(update):
            check.before_step(batch)
        waiting = update.rates.apply(update.optimizer, batch.step, lr_scale)
        if update.plan.closure:
            sums, norm = update.apply_with_closure(
                lambda: self._find_gradient(_copy_of(batch), waiting),
                lambda calls: self.seed(batch.step, _UPDATE + calls),
            )
        else:
            sums = self._find_gradient(batch, waiting)
            if update.may_draw:  # Alike where the ranks update the same weights.
                is_sliced = self.traits.shards_weights or self.traits.uses_deepspeed
                self.seed(batch.step, _UPDATE + self.mesh.data_rank * is_sliced)
            norm = update.apply()
        if check:
            check.after_step(sums)
        if norm is not None and self.mesh.data_rank == 0:
            # A step that overflows in fp16 is skipped, and has no norm.
            sums.append({"grad_norm": norm.nan_to_num(0, 0), "grad_norm/count": norm.isfinite()})
        return sums

    def _find_gradient(self, batch: Batch, waiting: list[Tensor]) -> list[Sums]:
        """The whole batch's, over all ranks. That of the `waiting` parameters is zero."""
        update, wrappers = self.update, self._step_wrappers
        if waiting:
            wrappers = [*wrappers, lambda _: update.without_gradients(waiting)]
        try:
            with _entered(wrappers, batch) if wrappers else _NOTHING:
                sums = self._accumulate(batch)
        except RuntimeError as error:
            raise_if_out_of_memory(error, "training", min(self._cut.micro_batch_size, batch.size))
            raise
        if not update.plan.phase:
            self._check_trained_set()
        if self.gradient_use:
            update.leave_out(self.gradient_use.unused(update.named))
        return sums

    def _check_trained_set(self) -> None:
        """The optimizer and the engines are built for one set of trained parameters."""
        for name, parameter, flag in self._flags:
            if parameter.requires_grad != flag:
                raise UserError(
                    f"requires_grad of {name} changed during the run.\nTo train a layer from some "
                    "step on, leave it trainable, and give it a param_groups entry with start_step."
                )

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss = losses.loss_of(self, batch)
        for part in batch.parts:
            self._set_gradient_sync(part is batch.parts[-1])
            with self._around_part(part):
                loss.backward(part)
        return loss.sums

    def _set_gradient_sync(self, is_last: bool) -> None:
        """Say whether the next micro-batch is the last, whose gradients must be reduced."""

    def seed(self, step: int, number: int) -> None:
        """`number` is the micro-batch's place in its global batch."""
        # Dropout that is a function call cannot be switched off to overfit, only repeated.
        key = derive(self._model_key, 0 if self.settings.trainer.overfit else step, number)
        device = self.world.accelerator
        (device.seed_torch if self._is_built_in else device.seed_everything)(key)
        for generator in self._generators:
            generator.seed(key)

    def forward(self, step: int, call: StepCall) -> Any:
        self.seed(step, call.part.span.number)
        with _entered(self.watchers, step, call) if self.watchers else _NOTHING:
            return self._forward(call)

    @contextmanager
    def _checking_calls(self, *_: Any) -> Iterator[None]:
        with self._in_order("forward"):
            yield
        self._norms.check_calls()

    def _in_order(self, kind: str) -> AbstractContextManager[Any]:
        if self._order_check and (self._norms.see_batch or self.traits.shards_weights):
            return self._order_check.during(f"{kind} {self._step.phase}")
        return _NOTHING

    def backward(self, terms: Tensor, weight: float, part: MicroBatch) -> None:
        """Backpropagate the sum of the loss's terms, times `weight`."""
        if weight and not terms.requires_grad:
            which = f"the phase {self._step.phase} matches" if self._step.phase else "is trained"
            raise UserError(f"the loss does not depend on any parameter that {which}.")
        is_real = terms.requires_grad and not part.span.is_filler
        if self.gradient_use:
            self.gradient_use.begin_pass(counts=is_real)
        if weight and not self._order_check:
            return self._backward(terms, weight)
        if not terms.requires_grad:
            if not self.gradient_use:
                return
            # The other ranks wait for this pass, even though it adds nothing.
            terms = torch.stack([parameter.sum() for parameter in self.update.parameters])
        zeroed: set[Tensor] = set()
        if not weight and is_real and self._norms.see_batch:
            losses.drop_nans_in_backward(terms)
        elif not weight:
            trained = (p for p in self.update.parameters if p.requires_grad)
            zeroed = {*losses.leaves_of(terms), *trained}
        with self._in_order("backward"), losses.zeroed_gradients(zeroed):
            self._backward(terms, weight)

    def _backward(self, terms: Tensor, weight: float) -> None:
        terms = self.update.precision.scaled(terms)
        weights = _constant(weight, terms.shape, terms.dtype, self.device)
        if terms.is_cpu and not torch.overrides.has_torch_function_unary(terms):
            # Tensor.backward's checks are a tenth of a tiny model's step. Gradient hooks still run.
            _run_backward((terms,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            terms.backward(weights)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module is in the mode that it had, which a callback may have chosen."""
        if self.task.phases:  # Such a task may set the parameters' flags.
            self._check_trained_set()
        flags = training_only(self._trained, self._trained) if self.task.phases else _NOTHING
        with flags, self.forward_state.evaluating():
            self.inference.release_parameters()
            with modules.in_eval_mode(self._step), torch.no_grad(), self.task.evaluating():
                yield
            self.inference.release_parameters()

    @contextmanager
    def running_callbacks(self, in_eval_mode: bool) -> Iterator[None]:
        """Surrounds the user's callbacks, which may change the weights and the layers' modes."""
        if in_eval_mode:
            with (
                self.state.optimizer_in_eval_mode(is_exact=False),
                modules.in_eval_mode_for_callbacks(self._step, self.model),
            ):
                yield
        else:
            modes = [(module, module.training) for module in self._modules]
            yield
            if not self.model.training:  # A layer's new mode lasts, but not the whole model's.
                modules.restore_modes(modes)
        for update in self.updates:  # One that computes saliency must not change the next step.
            update.clear_gradients()


def _entered(wrappers: list[Wrapper], *arguments: Any) -> AbstractContextManager[Any]:
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper(*arguments))
        return stack.pop_all()


def call_first(action: Callable[..., object], owner: Any, method: str) -> None:
    """From now on, `action` gets the arguments of each call of a library's method before it."""
    original = getattr(owner, method)

    def both(*arguments: Any) -> Any:
        action(*arguments)
        return original(*arguments)

    setattr(owner, method, both)


def _is_built_in(model: nn.Module, settings: Settings) -> bool:
    """Whether the model and the task are anyrank's, with no code of the user's in them."""
    nodes = settings.model, settings.task
    targets = [str(node["_target_"]) for node in nodes if "_target_" in node]
    sources = {type(layer).__module__ for layer in model.modules()}
    sources |= {target.rpartition(".")[0] for target in targets}
    is_ours = all(t.startswith(("anyrank.models.", "anyrank.trainer.tasks.")) for t in targets)
    return is_ours and not any(map(is_users_module, sources))


def _copy_of(batch: Batch) -> Batch:
    return batch._replace(parts=[copy_of(part) for part in batch.parts])


@lru_cache(maxsize=8)
def _constant(value: float, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


_ENGINES = {
    "ddp": "ddp:DdpEngine",
    "bitwise": "ddp:BitwiseEngine",
    "data_parallel": "ddp:DataParallelEngine",
    "deepspeed": "zero:ZeroEngine",
    "fsdp": "fsdp:FsdpEngine",
    "pipeline": "pipeline:PipelineEngine",
}


def create_engine(inputs: EngineInputs) -> Engine:
    """An engine's library is imported only when that engine is used."""
    name = "bitwise" if inputs.settings.trainer.bitwise else inputs.settings.engine_name
    return resolve_name(f"{__package__}.{_ENGINES[name]}")(inputs)

"""The training step that all engines share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import Batch, MicroBatch
from ...general_util.errors import UserError, raise_if_out_of_memory
from ...general_util.seeding import Stream, derive, generators_in
from ...general_util.user_code import is_users_module
from ..config.schema import Settings
from ..optim.groups import Rates
from ..tasks.task import Sums, copy_of, in_phase
from . import tensor_parallel
from .batch_norm import BatchNorms
from .collectives import GradientUse, order_check_for
from .cut_check import CutCheck
from .forward_state import ForwardState, refuse_writes_in_rehearsal
from .guards import TrainedSet, check_model_fits, sharing_initialisation
from .handover import Handover
from .inference import Inference, Rehearsal
from .inputs import EngineInputs
from .losses import CombinedLoss, CountedLoss, drop_nans_in_backward, leaves_of, zeroed_gradients
from .modules import ModeKeeper, generate_together, replaced
from .precision import AUTOCAST_TYPES, Precision, StoredTypes
from .recompute import recompute_activations
from .saved import saved_state_of
from .state import EngineState, WeightAverage
from .task_step import StepCall, TaskStep
from .traits import traits_of
from .update import Closure, Update, training_only

Wrapper = Callable[..., AbstractContextManager[Any]]

_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
_UPDATE = 2**62 + 1  # Takes a micro-batch's number in the seed, and is no micro-batch's.
_PHASE = 2**62  # Takes a step's place in the seed, and is no step.


class Engine:
    """Every method is collective. Subclasses place the model, and change the steps that differ."""

    _has_unchecked_weights = False
    """Whether no trial could show that the forward pass leaves sharded weights as they are."""

    def __init__(self, inputs: EngineInputs) -> None:
        self.model, self.task, self._cut = inputs.model, inputs.task, inputs.cut
        self.world, self.mesh, self.device = inputs.world, inputs.world.mesh, inputs.world.device
        self.settings, self.traits = inputs.settings, traits_of(inputs.settings)
        self.reports = self.mesh.tensor_rank == 0 and self.mesh.is_last_stage
        """Of the ranks that hold one sample's outputs, only one counts it."""
        self.loss_factor = self.mesh.data
        """Undoes the averaging of gradients over the data ranks."""
        self.watchers: list[Wrapper] = []
        """Surround each forward pass of training. They get the step's number and the `StepCall`."""
        self._step_wrappers: list[Wrapper] = []
        """Surround all passes over a batch. They get the batch."""
        self._is_built_in = _is_built_in(self.model, self.settings)
        self._has_updated = False
        self._set_up_model(inputs)
        self._set_up_updates(inputs)
        self._set_up_cutting(inputs)
        self._set_up_seeding()
        self._choose_wrappers(inputs)
        self.saved = saved_state_of(self.forward_state, self.updates, self._is_built_in)
        """What a checkpoint holds besides `state`."""

    def _set_up_model(self, inputs: EngineInputs) -> None:
        step = self._step = TaskStep(self.model, self.task, inputs.task_parts)
        check_model_fits(step.with_task(), self.task, self.settings, self.world)
        self._forward: Callable[[StepCall], Any] = step.forward
        self._order_check = order_check_for(self.settings, self.world, self._cut.norms_see_batch)
        precision = Precision(self.settings.trainer.eval_precision, self.device)
        self.inference = Inference(step, self.task, self.world, step, precision)
        self._place(inputs)
        if self._order_check and self.traits.shards_weights:
            self.inference.order_check = self._order_check
            generate_together(self.model)
        if mode := self.settings.trainer.compile:
            compiled = torch.compile(self.model, mode=None if mode is True else mode)
            step.substitute(compiled, in_evaluation=False)
        inputs.task_parts.to(self.device)
        if inputs.stored_types:
            step.stored_types = StoredTypes(step.with_task(), inputs.stored_types, self.model)
        self._modes = ModeKeeper(step, self.model)

    def _set_up_updates(self, inputs: EngineInputs) -> None:
        named, limit = self._step.trained_parameters(), self.settings.trainer.clip_grad_norm
        self._trained, self._trained_set = list(named.values()), TrainedSet(self._step.with_task())
        self.updates: list[Update] = []
        """One for each phase. Each makes its passes over a step's batch."""
        for plan in inputs.plans:
            optimizer = plan.make_optimizer(chosen := plan.select(named))
            rates = Rates(optimizer, plan.make_schedule)
            precision = Precision(inputs.precision, self.device)
            self.updates.append(
                Update(plan, optimizer, chosen, rates, limit, precision, self.world)
            )
        self.gradient_use = self._watch_gradients(named)
        self.state = self._wrap(inputs)
        self.state.set_optimizers_to_train()
        self.update = self.updates[0]
        """That of the phase whose turn it is."""

    def _set_up_cutting(self, inputs: EngineInputs) -> None:
        """What keeps the plain loop's result when a batch is cut, and the checks of that."""
        cut, settings, learner = self._cut, self.settings, self._step.with_task()
        norms = BatchNorms(learner, self.world, cut, self._order_check, settings.dist.timeout_s)
        precision = Precision(inputs.precision, self.device)
        rehearsal = Rehearsal(self.inference, precision, self.seed, norms)
        self._norms, self.forward_state = norms, ForwardState(rehearsal, cut, settings)
        self._handover = Handover(self.forward_state, self.updates, self.watchers)
        # Built-in models and tasks are checked by the tests, on any data that is not padded.
        is_tested = self._is_built_in and not (settings.data.collate or {}).get("_target_")
        self._cut_checks = {
            update: CutCheck(self.forward_state, update.plan, self._handover)
            for update in self.updates
            if cut.may_cut and not is_tested
        }

    def _set_up_seeding(self) -> None:
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        device = self.world.accelerator
        self._seed_globals = device.seed_torch if self._is_built_in else device.seed_everything
        # Without a cut they are saved instead, and run on as in the plain loop.
        holders = self.forward_state.holders.values() if self._cut.may_cut else ()
        self._generators = generators_in(*holders)

    def _choose_wrappers(self, inputs: EngineInputs) -> None:
        """Only those that this run needs, since each would slow a small model's step down."""
        trainer, has_peers = self.settings.trainer, self.mesh.data > 1
        self._around_micro_batch: Wrapper = nullcontext
        if self._cut.may_cut or has_peers or trainer.bitwise:
            self._step_wrappers.append(self.forward_state.step)
            self._around_micro_batch = self.forward_state.micro_batch
        if self._norms.has_work:
            self._step_wrappers.append(self._norms.step)
        if self._step.stored_types:  # The backward pass may run layers again.
            self._step_wrappers.append(lambda _: self._step.in_stored_types())
        if trainer.approximate and has_peers and not self.traits.shards_weights:
            self._step_wrappers.append(partial(sharing_initialisation, self.model, self.world))
        if inputs.precision in AUTOCAST_TYPES:
            self.watchers.append(lambda *_: self.precision.autocast())
        if self._order_check:
            self.watchers.append(self._checking_calls)

    def _place(self, inputs: EngineInputs) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(inputs)
        self._step.to(self.device)

    def _watch_gradients(self, named: dict[str, Any]) -> GradientUse | None:
        """None for an engine that leaves an unused parameter without a gradient."""
        return GradientUse(named, self.world)

    def _wrap(self, inputs: EngineInputs) -> EngineState:
        """Do what needs the optimizers, and return the engine's state."""
        return EngineState(self._step, self.updates, self.world)

    def _split_and_recompute(self, inputs: EngineInputs) -> None:
        if self.mesh.tensor > 1:
            plan = self.settings.tensor_plan
            tensor_parallel.apply_plan(self.model, plan, self.world, inputs.trial())
        wanted = self.settings.trainer.activation_checkpointing and self.mesh.pipeline == 1
        self._step.recomputes = wanted
        if wanted and not recompute_activations(self.model):
            raise UserError(
                "trainer.activation_checkpointing finds no nn.Sequential or nn.ModuleList in this "
                "model.\nPut its layers in one, or leave the option out."
            )

    @cached_property
    def average(self) -> WeightAverage | None:
        decay, release = self.settings.trainer.ema, self.inference.release_parameters
        return WeightAverage(self.state, decay, release) if decay else None

    @property
    def precision(self) -> Precision:
        return self.update.precision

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
        if self._has_unchecked_weights:
            refuse_writes_in_rehearsal(self.forward_state, batch)
        if self.saved.resume_check:
            self.saved.resume_check.begin_training(batch)

    def _run_phases(self, batch: Batch, lr_scale: float) -> list[Sums]:
        sums: list[Sums] = []
        self._trained_set.check()
        self._handover.before_step(batch)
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
                self._handover.end_turn()
                sums += [in_phase(str(plan.phase), of_part) for of_part in of_turn]
        return sums

    def _run(self, batch: Batch, lr_scale: float, checks_cut: bool = True) -> list[Sums]:
        """The present update's passes and its optimizer's step."""
        update = self.update
        if check := checks_cut and self._cut_checks.get(update):
            check.before_step(batch)
        waiting = update.rates.apply(update.optimizer, batch.step, lr_scale)
        if update.plan.closure:
            sums, norm = Closure(
                update,
                lambda: self._find_gradient(_copy_of(batch), waiting),
                lambda calls: self.seed(batch.step, _UPDATE + calls),
            ).step()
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
            if wrappers:
                with _entered(wrappers, batch):
                    sums = self._accumulate(batch)
            else:
                sums = self._accumulate(batch)
        except RuntimeError as error:
            raise_if_out_of_memory(error, "training", min(self._cut.micro_batch_size, batch.size))
            raise
        if not update.plan.phase:
            self._trained_set.check()
        if self.gradient_use:
            update.leave_out(self.gradient_use.unused(update.named))
        return sums

    def _loss_of(self, batch: Batch) -> CountedLoss | CombinedLoss:
        return CombinedLoss(self, batch) if self.task.combines else CountedLoss(self, batch)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss = self._loss_of(batch)
        for part in batch.parts:
            self._set_gradient_sync(part is batch.parts[-1])
            with self._around_micro_batch(part):
                loss.backward(part)
        return loss.sums

    def _set_gradient_sync(self, is_last: bool) -> None:
        """Say whether the next micro-batch is the last, whose gradients must be reduced."""

    def seed(self, step: int, number: int) -> None:
        """`number` is the micro-batch's place in its global batch."""
        if self.settings.trainer.overfit:
            step = 0  # Dropout that is a function call cannot be switched off, only repeated.
        self._seed_globals(key := derive(self._model_key, step, number))
        for generator in self._generators:
            generator.seed(key)

    def forward(self, step: int, call: StepCall) -> Any:
        self.seed(step, call.part.span.number)
        if not self.watchers:
            return self._forward(call)
        with _entered(self.watchers, step, call):
            return self._forward(call)

    @contextmanager
    def _checking_calls(self, *_: Any) -> Iterator[None]:
        with self._in_order("forward"):
            yield
        self._norms.check_calls()

    def _in_order(self, kind: str) -> AbstractContextManager[Any]:
        if self._order_check and (self._norms.see_batch or self.traits.shards_weights):
            return self._order_check.during(f"{kind} {self._step.phase}")
        return nullcontext()

    def backward(self, losses: Tensor, weight: float, part: MicroBatch) -> None:
        """Backpropagate the sum of the losses, times `weight`."""
        if weight and not losses.requires_grad:
            trained = f"the phase {self._step.phase} matches" if self._step.phase else "is trained"
            raise UserError(f"the loss does not depend on any parameter that {trained}.")
        is_real = losses.requires_grad and not part.span.is_filler
        if self.gradient_use:
            self.gradient_use.begin_pass(counts=is_real)
        if weight and not self._order_check:
            return self._backward(losses, weight)
        if not losses.requires_grad:
            if not self.gradient_use:
                return
            # The other ranks wait for this pass, even though it adds nothing.
            losses = torch.stack([parameter.sum() for parameter in self.update.parameters])
        zeroed: set[Tensor] = set()
        if not weight and is_real and self._norms.see_batch:
            drop_nans_in_backward(losses)
        elif not weight:
            zeroed = {*leaves_of(losses), *(p for p in self.update.parameters if p.requires_grad)}
        with self._in_order("backward"), zeroed_gradients(zeroed):
            self._backward(losses, weight)

    def _backward(self, losses: Tensor, weight: float) -> None:
        if scaler := self.update.precision.scaler:
            losses = scaler.scale(losses)
        weights = _constant(weight, losses.shape, losses.dtype, self.device)
        if losses.is_cpu and not torch.overrides.has_torch_function_unary(losses):
            # Tensor.backward's checks are a tenth of a tiny model's step. Gradient hooks still run.
            _run_backward((losses,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            losses.backward(weights)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.task.phases:  # Such a task may set the parameters' flags.
                self._trained_set.check()
                stack.enter_context(training_only(self._trained, self._trained))
            stack.enter_context(self.forward_state.evaluating())
            stack.enter_context(self.inference.evaluating())
            yield

    @contextmanager
    def running_callbacks(self, in_eval_mode: bool) -> Iterator[None]:
        """Surrounds the user's callbacks, which may change the weights and the layers' modes."""
        if in_eval_mode:
            with self.state.optimizer_in_eval_mode(is_exact=False), self._modes.in_eval_mode():
                yield
        else:
            with self._modes.in_training_mode():
                yield
        for update in self.updates:  # One that computes saliency must not change the next step.
            update.clear_gradients()


def _entered(wrappers: list[Wrapper], *arguments: Any) -> AbstractContextManager[Any]:
    if len(wrappers) == 1:
        return wrappers[0](*arguments)
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper(*arguments))
        return stack.pop_all()


def _is_built_in(model: nn.Module, settings: Settings) -> bool:
    """Whether the model and the task are anyrank's, with no code of the user's in them."""
    targets = [
        str(node["_target_"]) for node in (settings.model, settings.task) if "_target_" in node
    ]
    modules = {type(layer).__module__ for layer in model.modules()}
    modules |= {target.rpartition(".")[0] for target in targets}
    is_ours = all(
        target.startswith(("anyrank.models.", "anyrank.trainer.tasks.")) for target in targets
    )
    return is_ours and not any(map(is_users_module, modules))


def _copy_of(batch: Batch) -> Batch:
    return batch._replace(parts=[copy_of(part) for part in batch.parts])


@lru_cache(maxsize=8)
def _constant(value: float, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device).expand(shape)

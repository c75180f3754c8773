"""The optimizer step that all engines share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, lru_cache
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
from .collectives import GradientUse
from .cut_check import CutCheck
from .forward_state import ForwardState, Rehearsal
from .guards import TrainedSet, check_model_fits, sharing_initialisation
from .handover import Handover
from .inference import Inference
from .inputs import EngineInputs
from .losses import CombinedLoss, CountedLoss, drop_nans_in_backward, leaves_of, zeroed_gradients
from .modules import generate_together, lent_in_eval_mode, lent_in_training_mode, replaced
from .optimizer_state import with_modes
from .precision import Precision, StoredTypes
from .recompute import recompute_activations
from .roll_call import roll_call_for
from .saved import saved_state_of
from .state import EngineState, WeightAverage
from .task_step import StepCall, TaskStep
from .traits import traits_of
from .update import Closure, Update, UpdatePlan, training_only

_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
_UPDATE = 2**62 + 1  # Takes a micro-batch's number in the seed, and is no micro-batch's.
_PHASE = 2**62  # Takes a step's place in the seed, and is no step.


class Engine:
    """Every method is collective. Subclasses place the model, and change the steps that differ."""

    _state_class = EngineState
    _fills_in_gradients = True
    """Whether a parameter that no rank has used gets a gradient of zeros all the same."""

    def __init__(self, inputs: EngineInputs) -> None:
        self.model, self.task, self._cut = inputs.model, inputs.task, inputs.cut
        self.world, self.settings = inputs.world, inputs.settings
        self.mesh, self.device, trainer = self.world.mesh, self.world.device, self.settings.trainer
        self._step = TaskStep(self.model, self.task, inputs.task_parts)
        check_model_fits(self._step.with_task(), self.task, self.settings, self.world)
        self._model_key = derive(self.settings.seed, Stream.MODEL, self.mesh.pipeline_rank)
        is_built_in = _is_built_in(self.model, self.settings)
        accelerator = self.world.accelerator
        self._seed_all = accelerator.seed_torch if is_built_in else accelerator.seed_everything
        # Of the ranks that hold one sample's outputs, only one counts it.
        self.reports = self.mesh.tensor_rank == 0 and self.mesh.is_last_stage
        self.loss_factor = self.mesh.data
        """Undoes the averaging of gradients over the data ranks."""

        self._forward: Callable[[StepCall], Any] = self._step.forward
        self._roll_call = roll_call_for(self.settings, self.world, self._cut)
        in_evaluation = Precision(trainer.eval_precision, self.device)
        self.inference = Inference(self._step, self.task, self.world, self._step, in_evaluation)
        self.inference.roll_call = (
            self._roll_call if traits_of(self.settings).shards_weights else None
        )
        self._place(inputs)
        if self.inference.roll_call:
            generate_together(self.model)
        if mode := trainer.compile:
            compiled = torch.compile(self.model, mode=None if mode is True else mode)
            self._step.substitute(compiled, in_evaluation=False)
        inputs.task_parts.to(self.device)
        learner = self._step.with_task()
        if inputs.stored_types:
            self._step.stored_types = StoredTypes(learner, inputs.stored_types, self.model)
        named = {name: p for name, p in learner.named_parameters() if p.requires_grad}
        self._trained = list(named.values())
        self.updates = [self._make_update(plan, named, inputs.precision) for plan in inputs.plans]
        """Each has its own passes over a step's batch."""
        self._trained_set = TrainedSet(learner)
        self.gradient_use = self._watch_gradients(named) if self._fills_in_gradients else None
        self._wrap(inputs)
        self.update, self.precision = self.updates[0], self.updates[0].precision
        """Those of the phase whose turn it is."""
        for optimizer in (own for update in self.updates for own in with_modes(update.optimizer)):
            optimizer.train()
        self.state = self._make_state()

        timeout_s = self.settings.dist.timeout_s
        self._norms = BatchNorms(learner, self.world, self._cut, self._roll_call, timeout_s)
        precision = Precision(inputs.precision, self.device)
        rehearsal = Rehearsal(self.inference, precision, self.seed, self._norms)
        self.forward_state = ForwardState(rehearsal, self._cut, self.settings)
        is_cut = self._cut.may_cut
        # Uncut, they are saved instead, and run on as in the plain loop.
        self._generators = generators_in(*self.forward_state.holders.values()) if is_cut else []
        # Built-in models and tasks are checked by the tests, on any data that is not padded.
        is_known = is_built_in and not (self.settings.data.collate or {}).get("_target_")
        self._handover = Handover(self.forward_state, self.updates, self.watchers)
        self._cut_checks = {
            update: CutCheck(
                self.forward_state, not trainer.approximate, update.plan, self._handover
            )
            for update in self.updates
            if is_cut and not is_known
        }
        self.saved = saved_state_of(self.forward_state, self.updates, self.settings, is_built_in)
        """What a checkpoint holds besides `state`."""
        self._has_updated = False

    def _place(self, inputs: EngineInputs) -> None:
        """Shard the model as the engine needs, and move it to the device."""
        self._split_and_recompute(inputs)
        self._step.to(self.device)

    def _watch_gradients(self, named: dict[str, Any]) -> GradientUse:
        return GradientUse(named, self.world)

    def _wrap(self, inputs: EngineInputs) -> None:
        """What needs the optimizer."""

    def _make_update(self, plan: UpdatePlan, named: dict[str, Any], precision: str) -> Update:
        optimizer, limit = (
            plan.make_optimizer(plan.own(named)),
            self.settings.trainer.clip_grad_norm,
        )
        rates, scaled = Rates(optimizer, plan.make_schedule), Precision(precision, self.device)
        return Update(plan, optimizer, plan.own(named), rates, limit, scaled, self.world)

    def _make_state(self) -> EngineState:
        return self._state_class(self._step, self.updates, self.world)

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
        decay = self.settings.trainer.ema
        return (
            WeightAverage(self.state, decay, self.inference.release_parameters) if decay else None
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
        position = self.task.position
        position.step, position.epoch = batch.step, batch.epoch + 1
        for update in self.updates if self.update.plan.make_schedule else ():
            update.rates.move_to(batch.step)
        is_skipped = batch.step + 1 in (self.settings.trainer.skip_steps or ())
        sums = [] if is_skipped else self._train_on(batch, lr_scale)
        position.step = batch.step + 1
        return sums if self.reports else []

    def _train_on(self, batch: Batch, lr_scale: float) -> list[Sums]:
        if not self._has_updated and self.saved.resume_check:
            self.saved.resume_check.begin_training(batch)
        sums = (self._take_turns if self.update.plan.phase else self._run)(batch, lr_scale)
        if not self._has_updated:
            self._has_updated = True
            self.saved.check()
        if self.mesh.tensor > 1:
            tensor_parallel.share_unsplit(self._trained)
        if self.average:
            self.average.update()
        return sums

    def _take_turns(self, batch: Batch, lr_scale: float) -> list[Sums]:
        sums: list[Sums] = []
        self._trained_set.check()
        self._handover.before_step(batch)
        for number, update in enumerate(self.updates):
            plan, self.update, self.precision = update.plan, update, update.precision
            for repeat in range(0 if batch.step % plan.every else plan.repeat):
                if self.inference.release_parameters:  # Gathered copies have flags of their own.
                    self.inference.release_parameters()
                with (
                    replaced(self, "_model_key", derive(self._model_key, _PHASE, number, repeat)),
                    replaced(self._step, "phase", plan.phase),
                    training_only(update.parameters, self._trained),
                ):
                    of_turn = self._run(_copy_of(batch), lr_scale, checks_cut=repeat == 0)
                self._handover.end_turn()
                sums += [in_phase(str(plan.phase), own) for own in of_turn]
        return sums

    def _run(self, batch: Batch, lr_scale: float, checks_cut: bool = True) -> list[Sums]:
        update = self.update
        if check := checks_cut and self._cut_checks.get(update):
            check.before_step(batch)
        if update.plan.closure:
            update.rates.apply(update.optimizer, batch.step, lr_scale)
            sums, norm = Closure(
                update,
                lambda: self._find_gradient(_copy_of(batch), lr_scale),
                lambda calls: self.seed(batch.step, _UPDATE + calls),
            ).step()
        else:
            sums = self._find_gradient(batch, lr_scale)
            if update.may_draw:  # Alike where the ranks update the same weights.
                sliced = (
                    traits_of(self.settings).shards_weights
                    or self.settings.engine_name == "deepspeed"
                )
                self.seed(batch.step, _UPDATE + self.mesh.data_rank * sliced)
            norm = update.apply()
        if check:
            check.after_step(sums)
        if norm is not None and self.mesh.data_rank == 0:
            # A step that overflows in fp16 is skipped, and has no norm.
            sums.append({"grad_norm": norm.nan_to_num(0, 0), "grad_norm/count": norm.isfinite()})
        return sums

    def _find_gradient(self, batch: Batch, lr_scale: float) -> list[Sums]:
        """The whole batch's, over all ranks."""
        update = self.update
        with ExitStack() as stack:
            stack.enter_context(self.forward_state.step(batch))
            self._norms.enter_step(batch, stack)
            if self._step.stored_types:  # The backward pass may run layers again.
                stack.enter_context(self._step.in_stored_types())
            is_replicated = self.mesh.data > 1 and not traits_of(self.settings).shards_weights
            if batch.step == 0 and is_replicated and self.settings.trainer.approximate:
                stack.enter_context(sharing_initialisation(self.model, self.world))
            stack.enter_context(update.accumulating(batch.step, lr_scale))
            try:
                sums = self._accumulate(batch)
            except RuntimeError as error:
                samples = min(self._cut.micro_batch_size, batch.size)
                raise_if_out_of_memory(error, "training", samples)
                raise
        if not update.plan.phase:
            self._trained_set.check()
        if self.gradient_use:
            update.leave_out(self.gradient_use.unused(update.named))
        return sums

    def _loss_of(self, batch: Batch) -> CountedLoss | CombinedLoss:
        if not self.task.combines:
            return CountedLoss(self, batch)
        return CombinedLoss(self, batch, not self.forward_state.surrounds_micro_batches)

    def _accumulate(self, batch: Batch) -> list[Sums]:
        loss = self._loss_of(batch)
        for part in batch.parts:
            with self._reducing(part is batch.parts[-1]), self.forward_state.micro_batch(part):
                loss.backward(part)
        return loss.sums

    def _reducing(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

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
    def lending(self, in_eval_mode: bool) -> Iterator[None]:
        """Surrounds the user's callbacks, which may change the weights and the layers' modes."""
        with ExitStack() as stack:
            if in_eval_mode:
                stack.enter_context(self.state.optimizer_in_eval_mode(is_exact=False))
            lent = lent_in_eval_mode if in_eval_mode else lent_in_training_mode
            stack.enter_context(lent(self._step, self.model))
            yield
        for update in self.updates:  # One that computes saliency must not change the next step.
            update.clear_gradients()

    def seed(self, step: int, number: int) -> None:
        """`number` is the micro-batch's place in its global batch."""
        if self.settings.trainer.overfit:
            step = 0  # Dropout that is a function call cannot be switched off, only held still.
        self._seed_all(key := derive(self._model_key, step, number))
        for generator in self._generators:
            generator.seed(key)

    def forward(self, step: int, call: StepCall) -> Any:
        self.seed(step, call.part.span.number)
        if not self.watchers and not self._roll_call:
            with self.precision.autocast():
                return self._forward(call)
        with self.precision.autocast(), self._together("forward"), ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher(step, call))
            result = self._forward(call)
        self._norms.check_calls()
        return result

    def _together(self, kind: str) -> AbstractContextManager[Any]:
        is_needed = self._norms.see_batch or traits_of(self.settings).shards_weights
        kind = f"{kind} {self._step.phase}"
        return self._roll_call.during(kind) if self._roll_call and is_needed else nullcontext()

    @cached_property
    def watchers(self) -> list[Callable[[int, StepCall], AbstractContextManager[Any]]]:
        """Contexts around each forward pass of training, through which replay and verify look."""
        return []

    def backward(self, losses: Tensor, weight: float, part: MicroBatch) -> None:
        """Backpropagate the sum of the losses, times `weight`."""
        if weight and not losses.requires_grad:
            trained = f"the phase {self._step.phase} matches" if self._step.phase else "is trained"
            raise UserError(f"the loss does not depend on any parameter that {trained}.")
        is_real = losses.requires_grad and not part.span.is_filler
        if self.gradient_use:
            self.gradient_use.begin_pass(counts=is_real)
        if not losses.requires_grad:
            if not self.gradient_use:
                return
            # The other ranks wait for this pass, even though it adds nothing.
            losses = torch.stack([parameter.sum() for parameter in self.update.parameters])
        with ExitStack() as stack:
            if self._roll_call:
                stack.enter_context(self._together("backward"))
            if not weight and is_real and self._norms.see_batch:
                drop_nans_in_backward(losses)
            elif not weight:
                own = (p for p in self.update.parameters if p.requires_grad)
                stack.enter_context(zeroed_gradients({*leaves_of(losses), *own}))
            self._backward(losses, weight)

    def _backward(self, losses: Tensor, weight: float) -> None:
        losses = self.precision.scaled(losses)
        weights = _constant(weight, losses.shape, losses.dtype, self.device)
        if losses.is_cpu and not torch.overrides.has_torch_function_unary(losses):
            # Tensor.backward's checks are a tenth of a tiny model's step. Gradient hooks still run.
            _run_backward((losses,), (weights,), False, False, (), True, accumulate_grad=True)
        else:
            losses.backward(weights)


def _is_built_in(model: nn.Module, settings: Settings) -> bool:
    """Whether the model and the task are anyrank's own, with no code of the user's in them."""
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

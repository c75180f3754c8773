"""Showing on the user's own code that cutting a batch changes neither the loss nor the state.

Some of a step's samples go through the task together, and then in two parts. The parts' losses,
weighed as training weighs them, must give the whole one. Nothing of these passes remains.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...data.batch import Batch, MicroBatch
from ...general_util import UserError, compat, replaced
from ...general_util.tensors import map_tensors
from ..tasks.language import router_weights
from ..tasks.task import BALANCING_LOSS, Sums
from .forward_state import ForwardState
from .modules import switch_off_dropout
from .state_tree import Place, StateSnapshot, assign, dotted, stored_buffers
from .task_step import StepCall
from .update import UpdatePlan

_LARGEST_PART = 10
_CHANCES = 3  # One batch may be unfit for the check, as one without any counted token is.
_RELATIVE, _ABSOLUTE = 1e-4, 1e-6
# A difference must keep its sign under this many seeds, and lie this far beyond its own spread.
_SEEDS, _DEVIATIONS = 16, 2.0
# A random mask that is empty at one level of the draws is full at another. Checks take turns.
_LEVELS = (0.5, 0.02, 0.98)
_ACCEPT = "trainer.approximate=true accepts a result that depends on the cut."

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_NORMAL = (torch.randn, torch.randn_like, Tensor.normal_)
_BERNOULLI = (torch.bernoulli, Tensor.bernoulli_)
_DRAWS = (*_NORMAL, *_BERNOULLI, torch.rand, torch.rand_like, Tensor.uniform_, torch.randint)
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.matmul, Tensor.matmul)
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly.
_MAX_FIXED_DRAWS = 10_000  # A loop that draws until it likes the value has to end.


class FixedDraws(TorchFunctionMode):
    """Dropout passes everything, and torch's other draws give one value for all elements.

    Draws that order or choose among the `size` samples are left alone. A uniform draw gives
    `level`, but one number for all samples, such as an offset, differs with the `seed`.
    """

    def __init__(self, size: int, level: float = 0.5, seed: int = 0) -> None:
        super().__init__()
        self._size, self._draws = size, 0
        self._level, self._shared_level = level, (0.5 + seed * _GOLDEN_RATIO) % 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            is_causal = args[5] if len(args) > 5 else kwargs.get("is_causal", False)
            return func(*args[:4], **kwargs | {"dropout_p": 0.0, "is_causal": is_causal})
        result = func(*args, **kwargs)
        if func in _DRAWS and self._draws < _MAX_FIXED_DRAWS:
            self._draws += 1
            result.data[...] = self._fixed_value(func, args, kwargs, result)
        return result

    def _fixed_value(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        def argument(place: int, name: str, default: Any = None) -> Any:
            return args[place] if len(args) > place else kwargs.get(name, default)

        is_shared = result.dim() == 0 or result.numel() == 1 < self._size
        level = self._shared_level if is_shared else self._level
        if func is Tensor.normal_:
            return argument(1, "mean", 0.0) + argument(2, "std", 1.0) / 2
        if func is Tensor.uniform_:
            low, high = argument(1, "from", 0.0), argument(2, "to", 1.0)
            return low + (high - low) * level
        if func in _BERNOULLI:
            chance = 0.5 if func is Tensor.bernoulli_ else argument(0, "input")
            return argument(1, "p", chance) >= level
        if func is torch.randint:
            given = *args[:2], kwargs.get("low"), kwargs.get("high")
            bounds = [number for number in given if type(number) is int]
            chooses_samples = not bounds or abs(max(bounds) - self._size) <= 1
            return result if chooses_samples else (sum(bounds) - 1) // 2
        return 0.5 if func in _NORMAL else level


class RoundingNoise(TorchFunctionMode):
    """Adds a few roundings' worth of noise to each layer, to show what rounding could explain."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _PRODUCTS or type(result) is not Tensor or not result.is_floating_point():
            return result
        noise = torch.empty(result.shape[:2]).uniform_(-4, 4, generator=self._generator)
        noise = noise.view(*noise.shape, *[1] * (result.dim() - noise.dim())).to(result)
        return result.addcmul(result, noise, value=torch.finfo(result.dtype).eps)


@contextmanager
def moving_outputs(
    model: nn.Module, distance: Tensor, size: int, sizes: dict[torch.Size, int]
) -> Iterator[None]:
    """The model runs without a graph, and what follows can be differentiated by `distance`.

    That is zero, and the direction is each output's cosine, which no other sample affects.
    That fails for an output that is reduced over the samples, as a model's own loss is. It shows
    by having one shape for another `size` of batch, of which `sizes` keeps track.
    """

    def moved(output: Tensor) -> Tensor:
        if not output.is_floating_point():
            return output
        if sizes.setdefault(output.shape, size) != size:
            raise ValueError("an output has no axis of samples")
        return output.detach() + distance * output.detach().cos().nan_to_num()

    def after(_model: nn.Module, _inputs: Any, outputs: Any) -> Any:
        torch.set_grad_enabled(had_gradients.pop())
        is_plain = type(outputs) in (Tensor, tuple, list, dict)
        return map_tensors(moved, outputs) if is_plain else outputs

    def before(*_: Any) -> None:
        had_gradients.append(torch.is_grad_enabled())
        torch.set_grad_enabled(False)

    had_gradients: list[bool] = []
    with (
        torch.enable_grad(),
        model.register_forward_pre_hook(before),
        model.register_forward_hook(after),
    ):
        yield


class _PassOptions(NamedTuple):
    """How the passes run. Some code needs autocast, or differentiates within its step."""

    fixed_draws: bool = True
    autocast: bool = False
    gradients: bool = False
    slope: bool = False


class _Measured(NamedTuple):
    loss: float
    slope: float = 0.0
    """Its derivative in one direction of the model's outputs, in which a detached weight shows."""


_OPTIONS = (
    _PassOptions(),
    _PassOptions(fixed_draws=False),
    _PassOptions(autocast=True),
    _PassOptions(True, True, True),
)


class _Unusable(Exception):
    """The passes give no number to compare."""


class CutCheck:
    """Collective. All ranks run the same samples, and go by the last rank's numbers."""

    def __init__(self, state: ForwardState, plan: UpdatePlan) -> None:
        """Each phase has one. Under trainer.approximate, it only finds the state that changes."""
        self._every, self._phase = plan.every, plan.phase
        self._state, self._rehearsal, self._cut = state, state.rehearsal, state.rehearsal.cut
        self._task, self._world = state.rehearsal.task, state.rehearsal.world
        self._is_due, self._has_passed, self._failures = True, False, 0
        self._problems: list[str] = []
        """Why this step could not be checked."""
        self._subject = f"the loss of the phase {plan.phase}" if plan.phase else "the loss"
        self._levels, self._distance = itertools.cycle(_LEVELS), torch.zeros((), requires_grad=True)
        # Where weights are sharded, gradients would set the engine's hooks off.
        has_slope = state.rehearsal.is_replicated and not (
            state.is_approximate or self._task.combines
        )
        self._fallbacks = (_PassOptions(slope=True), *_OPTIONS) if has_slope else _OPTIONS

    def before_step(self, batch: Batch) -> None:
        """Checks now and then, and in each attempt's first step that is cut."""
        steps = range(batch.step, max(batch.step - self._every, -1), -1)
        self._is_due |= any(map(self._cut.is_checked, steps))
        if not self._is_due or self._cut.micro_batches_in(batch) < 2:
            return
        self._is_due, self._step, self._level = False, batch.step, next(self._levels)
        self._state.compare_copies()
        attempts = itertools.product(self._cuts_of(batch), self._fallbacks)
        with self._rehearsal.trying() as original:
            for self._sizes, self._options in attempts:
                self._output_shapes: dict[torch.Size, int] = {}
                try:
                    self._check()
                    self._has_passed, self._failures, self._problems = True, 0, []
                    return
                except _Unusable as error:
                    self._problems += [] if self._options.slope else [str(error)]
                    original.restore()

    def after_step(self, sums: list[Sums]) -> None:
        """Only now, since a fault of the loss itself has shown in the step, with its own cause."""
        problems, self._problems = self._problems, []
        # With single samples, which fit in no batch, the mean over them is all that can be meant.
        has_single_samples = self._cut.micro_batch_size_is_set and self._cut.micro_batch_size == 1
        if not problems or has_single_samples or self._state.is_approximate:
            return
        if all(self._world.gather(all(math.isfinite(part.get("loss", 0)) for part in sums))):
            self._is_due, self._failures = True, self._failures + 1
            is_last = self._step + self._every > self._cut.last_step
            if self._failures == _CHANCES or (is_last and not self._has_passed):
                raise UserError(
                    f"{self._subject} cannot be checked for being a mean over samples, since it "
                    f"fails for other numbers of them than a micro-batch has: {problems[0]}.\nLet "
                    "the model, the task and the collate function take any number of samples, or "
                    "train on one rank without trainer.micro_batch_size. " + _ACCEPT
                )

    def _cuts_of(self, batch: Batch) -> list[list[int]]:
        """The sizes of two parts. The later ones are for code that fails on the first."""
        size = self._cut.part_size(batch.size)
        first = min(size, _LARGEST_PART)
        # Unequal parts show a wrong divisor even where all samples are alike.
        second = min(first, max(first - 2, 2), _LARGEST_PART - 4, batch.size - first)
        # Samples may come in groups, and two micro-batches may not fit in memory together.
        others = [(size // 2, size - size // 2), (size, min(size, batch.size - size))]
        return [list(cut) for cut in dict.fromkeys([(first, second), *others]) if all(cut)]

    def _check(self) -> None:
        for holder in self._rehearsal.holders.values():  # These depend on the cut by nature.
            if isinstance(holder, nn.Module):
                switch_off_dropout(holder)
                vars(holder).update(dict.fromkeys(vars(holder).keys() & router_weights(holder), 0))
        self._start = self._rehearsal.snapshot()
        whole, *parts = self._samples(0)
        self._state.example, collectives = parts[-1], compat.count_collectives()
        passed = self._pass(whole)
        communicates = compat.count_collectives() != collectives
        after = self._rehearsal.snapshot()  # Before `combine`, which sees all samples in any case.
        has_changes = any(self._world.gather(self._rehearsal.note_changes(self._start, after)))
        together = self._agreed_loss([passed])
        self._state.has_changes |= has_changes
        if not math.isfinite(together.loss):
            raise _Unusable(f"it is {together.loss}")
        if self._state.is_approximate:
            return
        if has_changes and self._state.runs_in_order:
            self._compare_overwritten(after)
            self._start = after  # A layer that sets itself up from its first samples has done so.
            together = self._loss([whole])
        # Code that reduces its state over the ranks is judged by the ranks' real copies.
        elif has_changes and not (communicates and self._rehearsal.is_replicated):
            self._compare_states(after)
        in_parts, (first, second) = self._loss(parts), self._sizes
        for which, subject in enumerate(["it", "its gradient along the model's outputs"]):
            if not _agree(together, in_parts, which) and self._difference_persists(which):
                raise UserError(
                    f"{self._subject} is no mean over samples: {subject} is {together[which]:.6g} "
                    f"for {first + second} samples together, and {in_parts[which]:.6g} from parts "
                    f"of {first} and {second}. The result would depend on the micro-batches and "
                    f"the ranks.\n{self._task.advice_on_cuts} The model must mask any padding. "
                    + _ACCEPT
                )

    def _samples(self, seed: int) -> list[MicroBatch]:
        """Those that fit in no one batch, as images of many sizes, have no whole to compare."""
        samples = []
        with suppress(Exception):
            samples = self._cut.whole_and_parts(self._step, self._sizes, seed)
        if not all(self._world.gather(bool(samples))):
            raise _Unusable("the samples cannot be put into one batch")
        return samples

    def _compare_states(self, after_whole: StateSnapshot) -> None:
        """What a pass leaves behind must not depend on its samples, if it is stored or used."""
        passed = self._pass(self._state.example)
        after_part = self._rehearsal.snapshot()
        self._agreed_loss([passed])
        places = after_whole.differences(after_part, is_exact=False)
        stored = stored_buffers(self._rehearsal.holders) | after_part.parameters
        self._state.refuse([place for place in places if place in stored])
        if self._tell_apart(places, self._task.phases or (None,), after_whole, after_part):
            self._state.refuse(places)

    def _compare_overwritten(self, after_whole: StateSnapshot) -> None:
        """State may build up over the micro-batches, but no phase may get the last one's alone."""
        if not (others := [phase for phase in self._task.phases or () if phase != self._phase]):
            return
        ends = []
        for start in (self._start, after_whole):
            self._loss([self._state.example], start=start)
            ends.append(self._rehearsal.snapshot())
        built_up = ends[0].differences(ends[1], is_exact=False)
        places = [at for at in after_whole.differences(ends[0], False) if at not in built_up]
        for name, key in after_whole.values.keys() & places:
            assign(self._rehearsal.holders[name], key, after_whole.values[name, key].restore())
        if self._tell_apart(places, others, self._rehearsal.snapshot(), ends[1]):
            names = sorted({dotted(*at) for at in itertools.chain(*self._world.gather(places))})
            raise UserError(
                f"the phase {self._phase} keeps {' or '.join(names)} for another, which would get "
                "only the last micro-batch's.\nKeep a tensor with a row for each sample, for a "
                "later phase of the same step, or compute it again there. " + _ACCEPT
            )

    def _tell_apart(
        self, places: list[Place], phases: Sequence[str | None], *states: StateSnapshot
    ) -> bool:
        """Whether two states, which differ in those places, give a phase different losses."""
        for phase in phases if any(self._world.gather(bool(places))) else ():
            losses = []
            for state in states:
                with replaced(self._rehearsal.step, "phase", phase), suppress(_Unusable):
                    losses.append(self._loss([self._state.example], start=state))
            if not losses and phase == self._phase:
                raise _Unusable("it fails in a second pass")
            if len(losses) == 1 or (losses and not _agree(losses[0], losses[1], 0)):
                return True
        return False

    def _difference_persists(self, which: int) -> bool:
        """Whether it is more than the loss's own draws and rounding can explain."""
        differences: list[float] = []
        for seed in range(1, _SEEDS + 1):
            whole, *parts = self._samples(seed)
            together, in_parts = self._loss([whole], seed), self._loss(parts, seed)
            differences.append(together[which] - in_parts[which])
            is_mixed = min(differences) < 0 < max(differences)
            if is_mixed or _agree(together, in_parts, which) or not math.isfinite(together[which]):
                return False
        if not all(map(math.isfinite, differences)):
            return True
        return abs(statistics.fmean(differences)) > _DEVIATIONS * statistics.stdev(differences)

    def _loss(
        self, parts: list[MicroBatch], seed: int = 0, start: StateSnapshot | None = None
    ) -> _Measured:
        return self._agreed_loss([self._pass(part, seed, start) for part in parts])

    def _pass(
        self, part: MicroBatch, seed: int = 0, start: StateSnapshot | None = None
    ) -> tuple[StepCall, Any] | Exception:
        (start or self._start).restore()
        options, rehearsal = self._options, self._rehearsal
        moving = moving_outputs(
            rehearsal.step.model, self._distance, part.size, self._output_shapes
        )
        try:
            with (
                torch.set_grad_enabled(options.gradients),
                moving if options.slope else nullcontext(),
                rehearsal.precision.autocast() if options.autocast else nullcontext(),
                # First, so that its own draws are not fixed.
                RoundingNoise(seed << 8 | part.size) if seed else nullcontext(),
                FixedDraws(part.size, self._level, seed) if options.fixed_draws else nullcontext(),
            ):
                passed = rehearsal.run_seeded(part, self._step, seed)
        except Exception as error:
            if self._world.mesh.pipeline > 1:
                raise  # The other stages wait for this one.
            return error
        if rehearsal.step.phase == self._phase:
            rehearsal.norms.remember_calls()
        return passed

    def _agreed_loss(self, passes: list[Any]) -> _Measured:
        """The passes' joint loss, unless one has failed on any rank."""
        try:
            for failure in (found for found in passes if isinstance(found, Exception)):
                raise failure
            outcome: Any = self._joint_loss(passes)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}".splitlines()[0]
        outcomes = self._world.gather(outcome)
        for problem in (found for found in outcomes if isinstance(found, str)):
            raise _Unusable(problem)
        return outcomes[-1]

    @torch.no_grad()
    def _joint_loss(self, passes: list[tuple[StepCall, Any]]) -> _Measured:
        if passes[0][1] is None:
            return _Measured(math.nan)
        size = sum(call.part.size for call, _ in passes)
        if self._task.combines:
            rows = {name: torch.cat([of[name] for _, of in passes]) for name in passes[0][1]}
            self._rehearsal.seed(self._step, 0)
            with FixedDraws(size), self._rehearsal.norms.rehearsing(size):
                scores = self._task.combined(rows, size, self._rehearsal.step.phase)
            return _Measured(float(scores.loss.mean()))
        total, loss, slope = math.fsum(call.count for call, _ in passes), 0.0, 0.0
        for scores in (call.scores for call, _ in passes if call.count):
            share = 1 / size if scores.units is None else scores.units / total
            loss += float(scores.loss.sum()) * share
            loss -= float(scores.sums.get(BALANCING_LOSS, 0)) / total
            has_slope = self._options.slope and BALANCING_LOSS not in scores.sums
            if has_slope and (terms := scores.loss).requires_grad:
                ones = torch.ones_like(terms)
                (term,) = torch.autograd.grad(terms, self._distance, ones, materialize_grads=True)
                slope += float(term) * share
        return _Measured(loss, slope)


def _agree(first: _Measured, second: _Measured, which: int) -> bool:
    """A slope's terms cancel, so its rounding is that of the loss."""
    least = max(_ABSOLUTE, _RELATIVE * abs(first.loss) if which else 0)
    return math.isclose(first[which], second[which], rel_tol=_RELATIVE, abs_tol=least)

"""Which parameters are trained, with which optimizers, and on which schedule of the rate."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

from ...general_util import UserError, log, patched, suggestion
from ...general_util.accelerator import CPU
from ...general_util.seeding import keeping_generators
from ...general_util.tensors import digest
from ..config import Node, Settings, build, locate
from ..config.checks import from_text, obstacle_to
from ..config.schema import PhaseSettings, SchedulerSettings
from ..config.targets import arguments_of, check_arguments, parameters_of
from ..engines import traits_of
from ..engines.modules import has_sparse_gradients
from ..engines.update import ClosureUse, UpdatePlan, is_torchs, with_modes
from ..optim.groups import GROUP_KEY, GroupedOptimizer, GroupPlan, TorchSchedule
from ..runs import Length
from ..tasks.task_parts import TaskParts
from .callbacks import Callback, LiveRun
from .evaluation import Objective

_ANYRANK_KEYS = ("match", "max_ndim", "lr_scale", "start_step", "optimizer")
_NEED_WHOLE_PARAMETERS = ("Adafactor", "Muon", "FilterMuon")
_MOST_TOY_STEPS = 10_000  # They outlast a warm-up, and take a few seconds.
# Their pieces fill the CPU's vectors too, so an element is rounded alike in a piece and the whole.
_TOY_SHAPES = (16, 16), (128,), (8, 16)
_COUNT = "a whole number, 0 or more", lambda value: type(value) is int and value >= 0
_RATE = "a number, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < math.inf
_ENTRY_RULES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "match": (
        "a list of patterns, in quotes if they start with a digit or *",
        lambda value: isinstance(value, str | list) and set(map(type, value)) == {str},
    ),
    "max_ndim": _COUNT,
    "start_step": _COUNT,
    "lr": _RATE,
    "lr_scale": _RATE,
    "optimizer": ("a node with a _target_", lambda v: type(v) is dict and "_target_" in v),
}
Schedule = Callable[[int], float]
_ONECYCLE_START, _ONECYCLE_END = 1 / 25, 1 / 25 / 1e4  # OneCycleLR's defaults.
_REMEMBERED = ("best", "num_bad_epochs")


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    number: int
    names: list[str]
    size: int
    entry: Node
    """As in the config. Empty for group 0, which has the parameters that no entry takes."""

    @property
    def key(self) -> str:
        return f"param_groups[{self.number - 1}]"

    def __str__(self) -> str:
        title = self.key if self.number else "The other parameters"
        shown = ", ".join(f"{key}={value}" for key, value in self.entry.items())
        return f"{title}: {self.size:,} values in {len(self.names)} tensors; {shown or 'defaults'}"


class Selection:
    """Applies `freeze`, `param_groups` and `phases` to the plain model, before any sharding."""

    def __init__(self, model: nn.Module, task_parts: TaskParts, settings: Settings) -> None:
        whole = task_parts.with_task_modules(model)
        for parameter in _matching(whole, settings.freeze or [], "freeze"):
            parameter.requires_grad_(False)
        self.groups = _assign_groups(whole, settings.param_groups)
        self.phases = _assign_phases(whole, settings.phases or [PhaseSettings(match="*")])
        named = model.named_parameters(remove_duplicate=False)
        self.frozen = {f"model/{name}" for name, parameter in named if not parameter.requires_grad}
        self.count = sum(parameter.numel() for parameter in whole.parameters())


def _matching(model: nn.Module, patterns: list[str] | str, key: str) -> set[nn.Parameter]:
    # A tied weight goes by each of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
        if not matched:
            raise UserError(
                f"{key} has the pattern {pattern}, which matches no parameter.\nNames look like "
                f"{', '.join(list(named)[:3])}. If you mean a whole module, write {pattern}.*"
            )
        found.update(matched)
    return found


def _assign_groups(model: nn.Module, entries: list[Node] | None) -> list[ParameterGroup]:
    """A trained parameter joins the first entry that matches it. Empty groups are left out."""
    left = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = []
    for number, entry in enumerate(entries or [], 1):
        key = f"param_groups[{number - 1}]"
        # ${oc.env:…} always gives text.
        entry = {k: v if k in ("match", "optimizer") else from_text(v) for k, v in entry.items()}
        if "match" not in entry and "max_ndim" not in entry:
            raise UserError(f"{key} selects no parameters.\nGive it match, max_ndim or both.")
        for name, (wording, holds) in _ENTRY_RULES.items():
            if name in entry and not holds(entry[name]):
                raise UserError(f"{key}.{name} must be {wording}, not {entry[name]!r}.")
        matched = _matching(model, entry.get("match", "*"), key)
        most = entry.get("max_ndim", math.inf)
        names = [name for name, p in left.items() if p in matched and p.dim() <= most]
        if not names:
            log.warning(f"{key} is empty: what it matches is frozen, or in an earlier entry.")
        groups.append(ParameterGroup(number, names, sum(left.pop(n).numel() for n in names), entry))
    others = ParameterGroup(0, list(left), sum(p.numel() for p in left.values()), {})
    return [group for group in [others, *groups] if group.names]


def _assign_phases(
    model: nn.Module, phases: list[PhaseSettings]
) -> list[tuple[PhaseSettings, set[str]]]:
    """Each with the names of its trained parameters. One may be in several."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assigned = []
    for phase in phases:
        subject = f"the phase {phase.name}" if phase.name else "the optimizer"
        matched = _matching(model, phase.match, subject)
        if not (names := {name for name in trained if trained[name] in matched}):
            raise UserError(
                f"all that {subject} matches is frozen, so it has no parameter to train."
            )
        assigned.append((phase, names))
    if left := [name for name in trained if not any(name in names for _, names in assigned)]:
        raise UserError(
            f"no phase matches the trained parameter {left[0]}.\n"
            "Add a pattern to a phase's match, or to freeze."
        )
    return assigned


def plan_updates(
    settings: Settings, precision: str, model: nn.Module, selection: Selection, total_steps: int
) -> list[UpdatePlan]:
    """One for each phase, or just one."""
    scheduler, schedule = settings.scheduler, None
    if scheduler.name == "custom" and _takes_optimizer(scheduler):  # It sets the rates itself.
        for_optimizer = partial(_torch_scheduler, _custom_node(scheduler), "scheduler", total_steps)
        schedule = partial(TorchSchedule, for_optimizer, scheduler)
    is_dense = not has_sparse_gradients(*model.modules())

    def plan(number: int, phase: PhaseSettings, names: set[str]) -> UpdatePlan:
        usual = f"phases[{number}].optimizer" if phase.optimizer else "optimizer"
        groups = [group for group in selection.groups if names.intersection(group.names)]
        keys = {g: f"{g.key}.optimizer" if "optimizer" in g.entry else usual for g in groups}
        nodes = {
            keys[g]: g.entry.get("optimizer", phase.optimizer or settings.optimizer) for g in groups
        }
        is_grouped = len(nodes) > 1 or any(group.entry.get("start_step") for group in groups)
        for key, node in nodes.items():
            if closure := _closure_use(node, key):
                _check_closure_fits(node, settings, precision, is_grouped)
            _check_fits_engine(node, key, settings, min(total_steps, _MOST_TOY_STEPS))

        def make(named: dict[str, nn.Parameter]) -> Optimizer:
            if not named:
                raise UserError("one of the model's stages has no parameter to train.")
            may_fuse = is_dense and all(map(torch.is_floating_point, named.values()))
            optimizers = []
            # A pipeline stage has only some of the parameters.
            here = {group: [named[n] for n in group.names if n in named] for group in groups}
            for key, node in nodes.items():
                if held := {g: here[g] for g in groups if here[g] and keys[g] == key}:
                    fused = may_fuse and _can_fuse(node, key, settings, precision)
                    optimizers.append(_build(node, key, held, fused, bool(settings.param_groups)))
            optimizer: Any = GroupedOptimizer(optimizers) if is_grouped else optimizers[0]
            if traits_of(settings).uses_dtensors and not is_torchs(optimizer):
                optimizer.step = _ReadingWholeNumbers()(optimizer.step)
            return optimizer

        turns = phase.name or None, names, phase.repeat, phase.every
        return UpdatePlan(make, schedule, closure, settings.trainer.clip_grad_norm, *turns)

    return [plan(number, *phase) for number, phase in enumerate(selection.phases)]


def _build(
    node: Node, key: str, held: dict[ParameterGroup, Any], fused: bool, has_groups: bool
) -> Optimizer:
    """`held` has each group's parameters."""
    if not has_groups:
        return build(node, key, *held.values(), fused=fused or None)
    lists = [
        {"params": parameters} | {k: v for k, v in group.entry.items() if k not in _ANYRANK_KEYS}
        for group, parameters in held.items()
    ]
    optimizer = build(node, key, lists, fused=fused or None)
    if len(optimizer.param_groups) != len(held):
        raise UserError("this optimizer makes groups of its own.\nLeave param_groups out.")
    known = [*optimizer.defaults, *_ANYRANK_KEYS]
    for group, built in zip(held, optimizer.param_groups, strict=True):
        for option in group.entry.keys() - known:
            raise UserError(
                f"{group.key}.{option} is no option of {key}.\n{suggestion(option, known)}"
            )
        built["lr"] = built["lr"] * group.entry.get("lr_scale", 1)
        built[GROUP_KEY] = GroupPlan(group.number, group.entry.get("start_step", 0))
    return optimizer


def _can_fuse(node: Node, key: str, settings: Settings, precision: str) -> bool:
    target = locate(node, key)
    if precision == "fp16" and target is torch.optim.SGD:
        return False  # A first step that the loss scaler skips leaves its momentum uninitialised.
    if traits_of(settings).uses_dtensors and target not in (torch.optim.Adam, torch.optim.AdamW):
        return False  # Of the fused kernels, only Adam's know FSDP's sharded tensors.
    return "fused" in parameters_of(target) and not (node.get("foreach") or node.get("dampening"))


class _ReadingWholeNumbers(TorchDispatchMode, ContextDecorator):
    """A sum over FSDP's tensors spans all ranks, but `float` and `item` would read this rank's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and hasattr(args[0], "full_tensor"):
            return args[0].full_tensor().item()
        return func(*args, **(kwargs or {}))


def _check_fits_engine(node: Node, key: str, settings: Settings, steps: int) -> None:
    target, traits, dist = locate(node, key), traits_of(settings), settings.dist
    name = getattr(target, "__name__", node["_target_"])
    slices = traits.flattens_parameters or dist.tensor_parallel > 1

    def piece_of(whole: Tensor) -> Tensor:
        piece = whole[tuple(slice(size // 2 if slices else 0, None) for size in whole.shape)]
        return (piece.flatten() if traits.flattens_parameters else piece).clone()

    fits = name not in _NEED_WHOLE_PARAMETERS or not (slices or traits.uses_dtensors)
    if (slices or dist.pipeline_parallel > 1) and not target.__module__.startswith("torch.optim"):
        with _on_a_toy():  # After an error, the run itself will show what it met.
            # One rank lacks the last parameter, and must update its pieces of the others alike.
            wholes = _trained_toy(node, key, steps, _TOY_SHAPES, Tensor.clone)
            pieces = _trained_toy(node, key, steps, _TOY_SHAPES[:-1], piece_of)
            fits = fits and digest(pieces) == digest(*map(piece_of, wholes[:-1]))
    if not fits:
        raise UserError(
            f"{name} needs whole parameters, or a statistic over all of them, and each rank would "
            "hand it only a part.\nUse engine=ddp, without tensor or pipeline parallelism. To "
            "treat parameters by their shape, use param_groups with max_ndim."
        )


def _trained_toy(
    node: Node, key: str, steps: int, shapes: Any, piece_of: Callable[[Tensor], Tensor]
) -> list[nn.Parameter]:
    """As under ZeRO, the optimizer is built on whole weights, and steps on their pieces."""
    CPU.seed_everything(0)
    weights = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    optimizer = build(node, key, weights[:])
    for weight in weights:
        for name, value in optimizer.state.get(weight, {}).items():
            if getattr(value, "shape", None) == weight.shape:
                optimizer.state[weight][name] = piece_of(value)
        weight.data = piece_of(weight.data)
    for member in with_modes(optimizer):
        member.train()
    for step in range(steps):
        CPU.seed_everything(step)
        for weight in weights:  # A rule may apply only to large gradients, or to vanishing ones.
            weight.grad = (weight.data + step / 100).sin() * (100, 1e-14, 1)[step % 3]
        optimizer.step()
    return weights


def _closure_use(node: Node, key: str) -> ClosureUse | None:
    """Whether an optimizer needs a closure, and how it uses one.

    A signature seldom tells: SAM's has `closure=None` like any other, and then asserts on it.
    """
    target = locate(node, key)
    if target.__module__.startswith(("torch.optim", "anyrank.")):
        return "alone" if target is torch.optim.LBFGS else None

    def visits(has_gradient: bool, has_closure: bool) -> list[Any]:
        """The weights at each call of the closure, and after the step. Empty if that fails."""

        def closure() -> Tensor:
            weight.grad = weight.detach().cos()
            visited.append(weight.tolist())
            return weight.detach().sin().sum()

        with _on_a_toy():
            weight, visited = nn.Parameter(torch.randn(4, 6)), list[Any]()
            weight.grad = weight.detach().cos() if has_gradient else None
            build(node, key, [weight]).step(*[closure] * has_closure)
            return [*visited, weight.tolist()]
        return []

    if visits(has_gradient=True, has_closure=False):
        return None
    if expected := visits(has_gradient=True, has_closure=True):
        is_alone = len(expected) > 1 and visits(has_gradient=False, has_closure=True) == expected
        return "alone" if is_alone else "after_gradient"
    # It may need a GPU, other shapes or the other ranks.
    closure = parameters_of(getattr(target, "step", lambda: None)).get("closure")
    return "after_gradient" if closure and closure.default is closure.empty else None


@contextmanager
def _on_a_toy() -> Iterator[None]:
    """An error ends the block. A forked process could not ask CUDA what torch's optimizers do."""
    with (
        keeping_generators(),
        warnings.catch_warnings(action="ignore"),
        patched("torch.distributed.GroupMember.WORLD", None),
        torch.compiler.set_stance("force_eager"),
        suppress(Exception),
    ):
        CPU.seed_everything(0)
        yield


def _check_closure_fits(node: Node, settings: Settings, precision: str, is_grouped: bool) -> None:
    obstacles = [
        is_grouped and "a start_step or a second optimizer in param_groups",
        precision == "fp16" and "fp16's loss scale",
        obstacle_to(settings, "ddp", "data_parallel"),
    ]
    for obstacle in filter(None, obstacles):
        raise UserError(
            f"{node['_target_']} needs a closure, which does not combine with {obstacle}.\n"
            "Use engine=ddp in fp32 or bf16, and give other parameters a phase of their own."
        )


class Plateau(Callback):
    """scheduler=plateau: torch's ReduceLROnPlateau, fed with the optimized metric."""

    def __init__(self, settings: SchedulerSettings, objective: Objective, base_rate: float) -> None:
        self._settings, self._objective = settings, objective
        # torch ignores falls below an absolute size, so it must see the real rate.
        self._base_rate = base_rate or 1.0
        self._state: dict[str, Any] = {"lr": self._base_rate}

    def factor(self, _step: int) -> float:
        return self._state["lr"] / self._base_rate

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        settings, mode = self._settings, cast(Any, self._objective.mode)
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=self._state["lr"])
        lowest = (settings.min_factor or 0) * self._base_rate
        scheduler = lr_scheduler.ReduceLROnPlateau(
            stand_in, mode, settings.factor, settings.patience, min_lr=lowest
        )
        watched = [self._objective.metric, mode]
        if self._state.get("watched") == watched:
            vars(scheduler).update({key: self._state[key] for key in _REMEMBERED})
        scheduler.step(metrics.get(str(self._objective.metric), math.nan))
        self._state = {key: getattr(scheduler, key) for key in _REMEMBERED}
        self._state |= {"lr": stand_in.param_groups[0]["lr"], "watched": watched}

    def state_dict(self) -> dict[str, Any]:
        return {**self._state, "base_rate": self._base_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A fork may have another optimizer.lr, to which the falls so far then apply.
        self._state = {**state, "lr": state["lr"] * (self._base_rate / state["base_rate"])}


def schedule_for(settings: Settings, length: Length, plateau: Plateau | None) -> Schedule:
    """Steps count from 0."""
    scheduler, total = settings.scheduler, length.total_steps
    share = scheduler.warmup_fraction if scheduler.name == "cosine" else 0
    warmup = scheduler.warmup_steps or int(share * total)
    shape: Schedule = plateau.factor if plateau else partial(_factor, scheduler, length, warmup)
    if scheduler.name == "custom" and not _takes_optimizer(scheduler):
        node = _custom_node(scheduler)
        function, arguments = locate(node, "scheduler"), arguments_of(node, "scheduler")
        check_arguments(function, "scheduler", ["step", "total"], arguments)
        shape = partial(_custom_factor, partial(function, **arguments), total)
    lowest = scheduler.min_factor or 0.0
    return lambda step: (step + 1) / warmup if step < warmup else max(shape(step), lowest)


def _factor(settings: SchedulerSettings, length: Length, warmup: int, step: int) -> float:
    """That of a built-in schedule, after the warm-up."""
    total, epochs_done = length.total_steps, length.epochs_done
    match settings.name:
        case "step":
            return settings.gamma ** (epochs_done(step) // settings.step_size)
        case "multistep" if settings.milestones is not None:
            return settings.gamma ** sum(epochs_done(step) >= n for n in settings.milestones)
        case "multistep":
            return settings.gamma ** sum(step >= n for n in (total / 2, total * 3 / 4))
        case "cosine":
            return _eased(1, 0, (step - warmup) / (total - warmup))
        case "linear":
            return (total - step) / (total - warmup)
        case "wsd":
            return min(1.0, (total - step) / (settings.decay_fraction * total))
        case "onecycle":
            peak = warmup - 1 if warmup else max(settings.warmup_fraction * total - 1, 0)
            if step < peak:
                return _eased(_ONECYCLE_START, 1, step / peak)
            return _eased(1, _ONECYCLE_END, (step - peak) / max(total - 1 - peak, 1))
    return 1.0


def _eased(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _custom_node(settings: SchedulerSettings) -> Node:
    return {"_target_": settings._target_, **(settings.arguments or {})}


def _takes_optimizer(settings: SchedulerSettings) -> bool:
    target = locate(_custom_node(settings), "scheduler")
    is_scheduler = inspect.isclass(target) and issubclass(target, lr_scheduler.LRScheduler)
    return is_scheduler or "optimizer" in parameters_of(target)


def _torch_scheduler(node: Node, key: str, total: int | None, optimizer: Optimizer) -> Any:
    node = {name: value for name, value in node.items() if name != "_partial_"}
    parameters = parameters_of(locate(node, key))
    offered: Node = {"optimizer": optimizer, "total_steps": None if "epochs" in node else total}
    if "schedulers" in parameters and isinstance(node.get("schedulers"), list):
        members = [member if isinstance(member, dict) else {} for member in node.pop("schedulers")]
        offered["schedulers"] = [  # As SequentialLR has.
            _torch_scheduler(member, f"{key}.schedulers.{number}", None, optimizer)
            for number, member in enumerate(members)
        ]
    scheduler = build(node, key, *([] if "optimizer" in parameters else [optimizer]), **offered)
    follows_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    if follows_metric or not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise UserError(
            f"{key}._target_={node['_target_']} gives no LRScheduler that follows the step.\n"
            "Name one, or a function of (step, total). Use scheduler=plateau to follow a metric."
        )
    return scheduler


def _custom_factor(function: Callable[[int, int], Any], total: int, step: int) -> float:
    if not 0 <= (factor := function(step, total)) < math.inf:
        raise UserError(
            f"scheduler._target_ gave {factor!r} for step {step}.\nReturn a factor of 0 or more."
        )
    return float(factor)

"""Building the optimizer, once an engine has placed the parameters."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...general_util.accelerator import CPU
from ...general_util.errors import UserError, suggestion
from ...general_util.logger import get_child_logger
from ...general_util.seeding import keeping_generators
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.checks import from_text
from ..config.phases import obstacle_to
from ..config.schema import Node, PhaseSettings, Settings
from ..config.targets import build, locate, parameters_of
from ..engines.modules import has_sparse_gradients, replaced
from ..engines.update import ClosureUse, UpdatePlan
from ..optim.groups import GROUP_KEY, GroupedOptimizer, GroupPlan
from .build_schedule import torch_schedule_for

# Applying `freeze` and `param_groups` to the plain model, before any sharding.


log = get_child_logger("optimizer")
_OWN_KEYS = ("match", "max_ndim", "lr_scale", "start_step", "optimizer")


@dataclass(frozen=True)
class ParameterGroup:
    number: int
    names: list[str]
    size: int
    entry: Node
    """As in the config. Empty for group 0, which has the parameters that no entry takes."""

    @property
    def options(self) -> Node:
        return {key: value for key, value in self.entry.items() if key not in _OWN_KEYS}

    def __str__(self) -> str:
        title = f"param_groups[{self.number - 1}]" if self.number else "The other parameters"
        shown = ", ".join(f"{key}={value}" for key, value in self.entry.items())
        return f"{title}: {self.size:,} values in {len(self.names)} tensors; {shown or 'defaults'}"


def _matching(model: nn.Module, patterns: list[str], key: str) -> set[nn.Parameter]:
    # A tied weight goes by each of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        matched = [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
        if not matched:
            advice = f"Names look like {', '.join(list(named)[:3])}; * matches any part of one."
            if any(fnmatchcase(name, f"{pattern}.*") for name in named):
                advice = f"For all parameters of that module, write {pattern}.*"
            raise UserError(
                f"{key} has the pattern {pattern}, which matches no parameter.\n{advice}"
            )
        found.update(matched)
    return found


def freeze(model: nn.Module, patterns: list[str] | None) -> None:
    for parameter in _matching(model, patterns or [], "freeze"):
        parameter.requires_grad_(False)


def assign_groups(model: nn.Module, entries: list[Node] | None) -> list[ParameterGroup]:
    """A trained parameter joins the first entry that matches it. Empty groups are left out."""
    left = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = []
    for number, entry in enumerate(entries or [], 1):
        key = f"param_groups[{number - 1}]"
        # ${oc.env:…} always gives text.
        entry = {
            k: from_text(v) if k not in ("match", "optimizer") else v for k, v in entry.items()
        }
        _check_entry(entry, key)
        patterns = entry.get("match", ["*"])
        matched = _matching(model, [patterns] if isinstance(patterns, str) else patterns, key)
        most = entry.get("max_ndim", math.inf)
        names = [name for name, p in left.items() if p in matched and p.dim() <= most]
        if not names:
            log.warning(f"{key} is empty: what it matches is frozen, or in an earlier entry.")
        groups.append(ParameterGroup(number, names, sum(left.pop(n).numel() for n in names), entry))
    others = ParameterGroup(0, list(left), sum(p.numel() for p in left.values()), {})
    return [group for group in [others, *groups] if group.names]


def assign_phases(model: nn.Module, phases: list[PhaseSettings] | None) -> list[set[str]]:
    """The names of each phase's trained parameters. One may be in several."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    names = []
    for phase in phases or []:
        patterns = [phase.match] if isinstance(phase.match, str) else phase.match
        matched = _matching(model, patterns, f"the phase {phase.name}")
        names.append({name for name, parameter in trained.items() if parameter in matched})
        if not names[-1]:
            raise UserError(f"all that the phase {phase.name} matches is frozen.\nLeave it out.")
    if phases and (left := [name for name in trained if not any(name in own for own in names)]):
        more = f", nor {len(left) - 1} more" if len(left) > 1 else ""
        raise UserError(
            f"no phase matches the trained parameter {left[0]}{more}.\n"
            "Add a pattern to a phase's match, or to freeze."
        )
    return names


def _check_entry(entry: Node, key: str) -> None:
    def require(name: str, holds: Callable[[Any], bool], wording: str) -> None:
        if name in entry and not holds(entry[name]):
            raise UserError(f"{key}.{name} must be {wording}, not {entry[name]!r}.")

    def are_patterns(value: Any) -> bool:
        return bool(value) and isinstance(value, str | list) and all(type(v) is str for v in value)

    if "match" not in entry and "max_ndim" not in entry:
        raise UserError(f"{key} selects no parameters.\nGive it match, max_ndim or both.")
    require("match", are_patterns, "a list of patterns, in quotes if they start with a digit or *")
    for name in ("max_ndim", "start_step"):
        require(name, lambda value: type(value) is int and value >= 0, "a whole number, 0 or more")
    for name in ("lr", "lr_scale"):
        require(
            name, lambda v: type(v) in (int, float) and 0 <= v < math.inf, "a number, 0 or more"
        )
    require(
        "optimizer", lambda v: isinstance(v, dict) and "_target_" in v, "a node with a _target_"
    )


# Finding out whether an optimizer needs a closure, and how it uses one.


def closure_use(node: Node, key: str) -> ClosureUse | None:
    """A signature seldom tells: SAM's has `closure=None` like any other, and then asserts on it."""
    target = locate(node, key)
    if target.__module__.startswith(("torch.optim", "anyrank.")):
        return "alone" if target is torch.optim.LBFGS else None
    try:
        # In this process, since a forked one could not ask CUDA what torch's optimizers ask it.
        with (
            keeping_generators(),
            warnings.catch_warnings(action="ignore"),
            replaced(dist.GroupMember, "WORLD", None),  # The toy must not reach other ranks.
        ):
            return _use_on_a_toy(partial(build, node, key))
    except Exception:  # It may need a GPU, other shapes or those ranks.
        closure = parameters_of(getattr(target, "step", lambda: None)).get("closure")
        return "after_gradient" if closure and closure.default is closure.empty else None


def _use_on_a_toy(make: Callable[[list[nn.Parameter]], Any]) -> ClosureUse | None:
    def stepped(has_gradient: bool, has_closure: bool) -> Tensor:
        CPU.seed_everything(0)
        weight = nn.Parameter(torch.randn(4, 6))
        optimizer = make([weight])

        def closure() -> Tensor:
            weight.grad = weight.detach().cos()
            visited.append(weight.detach().clone())
            return weight.detach().sin().sum()

        visited: list[Tensor] = []
        weight.grad = weight.detach().cos() if has_gradient else None
        with torch.compiler.set_stance("force_eager"):
            optimizer.step(*[closure] * has_closure)
        return torch.stack([*visited, weight.detach()])

    try:
        stepped(has_gradient=True, has_closure=False)
        return None
    except Exception:
        expected = stepped(has_gradient=True, has_closure=True)
    try:
        is_alone = torch.equal(stepped(has_gradient=False, has_closure=True), expected)
    except Exception:
        is_alone = False
    return "alone" if is_alone and len(expected) > 1 else "after_gradient"


def check_closure_fits(node: Node, settings: Settings, precision: str, is_grouped: bool) -> None:
    obstacle = obstacle_to(settings, "ddp", "data_parallel")
    advice = "Use engine=ddp, without tensor parallelism."
    if precision == "fp16":
        obstacle, advice = "fp16's loss scale", "Set trainer.precision=fp32 or bf16."
    if is_grouped:
        obstacle = "a start_step or a second optimizer in param_groups"
        advice = "Leave that out, or give those parameters a phase of their own."
    if obstacle:
        raise UserError(
            f"{node['_target_']} needs a closure, which does not combine with {obstacle}.\n{advice}"
        )


_NEED_WHOLE_PARAMETERS = ("Adafactor", "Muon", "FilterMuon")
MakeOptimizer = Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]


def plan_updates(
    settings: Settings,
    precision: str,
    model: nn.Module,
    groups: list[ParameterGroup],
    names_by_phase: list[set[str]],
    total_steps: int,
) -> list[UpdatePlan]:
    schedule = torch_schedule_for(settings, total_steps)
    if not settings.phases:
        make, closure = _optimizer(
            settings, precision, model, groups, "optimizer", settings.optimizer
        )
        return [UpdatePlan(make, schedule, closure)]
    plans = []
    for number, (phase, names) in enumerate(zip(settings.phases, names_by_phase, strict=True)):
        key = f"phases[{number}].optimizer" if phase.optimizer else "optimizer"
        own = [group for group in groups if names.intersection(group.names)]
        node = phase.optimizer or settings.optimizer
        make, closure = _optimizer(settings, precision, model, own, key, node)
        plans.append(
            UpdatePlan(make, schedule, closure, phase.name, names, phase.repeat, phase.every)
        )
    return plans


def _optimizer(
    settings: Settings,
    precision: str,
    model: nn.Module,
    groups: list[ParameterGroup],
    usual_key: str,
    usual: Node,
) -> tuple[MakeOptimizer, ClosureUse | None]:
    """`usual` is the optimizer of the groups that have none of their own."""
    nodes = {usual_key: usual}
    members: dict[str, list[ParameterGroup]] = defaultdict(list)
    for group in groups:
        key = usual_key
        if "optimizer" in group.entry:
            key = f"param_groups[{group.number - 1}].optimizer"
            nodes[key] = group.entry["optimizer"]
        members[key].append(group)
    is_grouped = len(members) > 1 or any(group.entry.get("start_step") for group in groups)
    closure = None
    for key in members:
        if closure := closure_use(nodes[key], key):
            check_closure_fits(nodes[key], settings, precision, is_grouped)
        _check_fits_engine(nodes[key], key, settings)
    may_fuse = not has_sparse_gradients(model)

    def make_one(key: str, named: dict[str, nn.Parameter]) -> torch.optim.Optimizer | None:
        # A pipeline stage has only some of the parameters.
        own = [(g, [named[name] for name in g.names if name in named]) for g in members[key]]
        own = [(group, parameters) for group, parameters in own if parameters]
        if not own:
            return None
        fused = may_fuse and _can_fuse(nodes[key], key, settings, precision)
        fused = fused and all(parameter.is_floating_point() for parameter in named.values())
        if not settings.param_groups:
            return build(nodes[key], key, own[0][1], fused=fused or None)
        lists = [{"params": parameters, **group.options} for group, parameters in own]
        optimizer = build(nodes[key], key, lists, fused=fused or None)
        _apply_entries(optimizer, [group for group, _ in own])
        return optimizer

    def make(named: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        if not named:
            raise UserError("the model, or one of its stages, has no parameter to train.")
        optimizers = [one for key in members if (one := make_one(key, named))]
        if len(optimizers) > 1 or any(group.entry.get("start_step") for group in groups):
            return GroupedOptimizer(optimizers)
        return optimizers[0]

    return make, closure


def _apply_entries(optimizer: torch.optim.Optimizer, groups: list[ParameterGroup]) -> None:
    if len(optimizer.param_groups) != len(groups):
        raise UserError("this optimizer makes groups of its own.\nLeave param_groups out.")
    for group, own in zip(groups, optimizer.param_groups, strict=True):
        for option in group.options.keys() - optimizer.defaults.keys():
            known = [*optimizer.defaults, "match", "max_ndim", "lr_scale", "start_step"]
            raise UserError(
                f"param_groups[{group.number - 1}].{option} is no option of "
                f"{type(optimizer).__name__}.\n{suggestion(option, known)}"
            )
        own["lr"] = own["lr"] * group.entry.get("lr_scale", 1)
        own[GROUP_KEY] = GroupPlan(group.number, group.entry.get("start_step", 0))


def _can_fuse(node: Node, key: str, settings: Settings, precision: str) -> bool:
    target = locate(node, key)
    if "fused" not in parameters_of(target) or node.get("foreach") or node.get("dampening"):
        return False
    if precision == "fp16" and target is torch.optim.SGD:
        return False  # A first step that the loss scaler skips leaves its momentum uninitialised.
    # Of the fused kernels, only Adam's know FSDP's sharded tensors.
    return settings.engine_name != "fsdp" or target in (torch.optim.Adam, torch.optim.AdamW)


def _check_fits_engine(node: Node, key: str, settings: Settings) -> None:
    target, engine = locate(node, key), settings.engine_name
    flattens = engine == "deepspeed" and settings.engine.zero_stage > 0
    if not (flattens or engine == "fsdp" or settings.dist.tensor_parallel > 1):
        return
    name = getattr(target, "__name__", str(node["_target_"]))
    # FSDP's tensors know their whole shape, so norms and reductions come out right there.
    is_unknown = engine != "fsdp" and not target.__module__.startswith("torch.optim")
    if name in _NEED_WHOLE_PARAMETERS or (is_unknown and not _is_elementwise(node, key, flattens)):
        raise UserError(
            f"{name} needs whole parameters, and engine={engine} would hand it slices here.\n"
            "Use engine=ddp or pipeline, without tensor parallelism. To treat parameters by their "
            "shape, use param_groups with max_ndim."
        )


def _is_elementwise(node: Node, key: str, flattens: bool) -> bool:
    """Whether it updates the halves of a small matrix and vector as it updates them whole."""

    def trained(in_halves: bool) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        wholes = [torch.randn(shape, generator=generator) for shape in ((4, 6), (6,))]
        optimizer = build(node, key, [nn.Parameter(whole) for whole in wholes])
        for group in optimizer.param_groups if in_halves else ():
            views = [p.detach().flatten() if flattens else p.detach() for p in group["params"]]
            group["params"] = [nn.Parameter(half) for view in views for half in view.chunk(2)]
        for step in range(3):
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                parameter.grad = (parameter.detach() + step).sin()
            optimizer.step()
        return torch.cat([whole.flatten() for whole in wholes])

    try:
        return try_on_copy(
            nn.Module(), lambda _: trained(False).allclose(trained(True), 1e-6, 1e-7)
        )
    except TrialFailed:
        return True  # The run itself will show what it met.

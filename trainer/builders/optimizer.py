"""Building the optimizer, once an engine has placed the parameters."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...general_util.errors import UserError, suggestion
from ...general_util.trial import TrialFailed, try_on_copy
from ..config.schema import Node, Settings
from ..engines.model.modules import has_sparse_gradients
from ..engines.update import ClosureUse, UpdatePlan
from ..optim.groups import GROUP_KEY, GroupedOptimizer, GroupPlan
from ..targets.build import build, locate, parameters_of
from .closures import check_closure_fits, closure_use
from .param_groups import ParameterGroup
from .schedule import torch_schedule_for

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

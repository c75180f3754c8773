"""What an optimizer keeps besides a state for each parameter: its own state dict, and its mode."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...general_util.errors import UserError
from ...general_util.tensors import moved_to
from ..config.schema import Settings
from ..optim.groups import members_of
from .state_tree import StateTree
from .traits import traits_of

_SLICING = ("fsdp", "pipeline")
_PLAIN = (bool, int, float, str, type(None), Tensor, list, tuple)


def is_torchs(optimizer: Optimizer) -> bool:
    return all(type(m).__module__.startswith("torch.optim") for m in members_of(optimizer))


def with_modes(optimizer: Optimizer) -> list[Any]:
    """Those that train at one point and are evaluated at another, as schedule-free ones are."""
    members = members_of(optimizer)
    return [m for m in members if all(callable(getattr(m, name, 0)) for name in ("train", "eval"))]


class OptimizerExtras:
    """Each parameter's state is saved by its name, which any engine can take. This is the rest."""

    def __init__(self, optimizer: Optimizer, settings: Settings, device: torch.device) -> None:
        self._optimizer, self._device, engine = optimizer, device, settings.engine_name
        self._is_zero = traits_of(settings).flattens_parameters
        self._sliced_by = f"engine={engine}" if self._is_zero or engine in _SLICING else None
        if settings.dist.tensor_parallel > 1:
            self._sliced_by = "dist.tensor_parallel"
        for member in with_modes(optimizer) if self._is_zero else ():
            raise UserError(
                f"{type(member).__name__} moves the weights in its train and eval, and under ZeRO "
                "it has only copies of them.\nUse engine=ddp or fsdp."
            )
        members = enumerate(members_of(optimizer))
        self._members = {str(place): member for place, member in members if not is_torchs(member)}
        self._attributes = StateTree(self._members, device, ignored=("state", "param_groups"))

    def state_dict(self) -> dict[str, Any]:
        if not self._members:
            return {}
        state = self._optimizer.state
        shared = {key: state[key] for key in state if not isinstance(key, Tensor)}
        has_groups = any(len(member.param_groups) > 1 for member in self._members.values())
        if shared and has_groups and self._is_zero:
            raise UserError(
                f"the optimizer keeps {next(iter(shared))!r} for all its groups, and ZeRO steps "
                "them one by one.\nUse engine=ddp or fsdp."
            )
        self._refuse_lost_tensors()
        return {
            "shared": shared,
            "attributes": self._attributes.state_dict(),
            "own": _without_objects_in_groups(self._custom_states()),
        }

    def _refuse_lost_tensors(self) -> None:
        """As in a dict by parameter. An optimizer with its own state dict answers for those."""
        for name, key in self._attributes.omissions().unsaved:
            member = self._members[name]
            known = set(map(id, _leaves(dict(member.state))))
            tensors = [leaf for leaf in _leaves(vars(member)[key]) if type(leaf) is Tensor]
            if type(member).state_dict is Optimizer.state_dict and set(map(id, tensors)) - known:
                raise UserError(
                    f"{type(member).__name__} keeps tensors in {key}, which a checkpoint cannot "
                    "hold.\nKeep them in self.state[parameter]."
                )

    def _custom_states(self) -> dict[str, Any]:
        states = {}
        for name, member in self._members.items():
            if (custom := self._custom_state(member)) is not None:
                states[name] = custom
                continue
            for key, inner in vars(member).items():  # A wrapper's state dict may leave it out.
                if isinstance(inner, Optimizer) and inner.state and inner.state is not member.state:
                    self._refuse_if_sliced(inner)
                    states[f"{name}.{key}"] = inner.state_dict()
        return states

    def _custom_state(self, member: Optimizer) -> Any:
        """None if its state dict tells nothing beyond its `state` and its groups."""
        if type(member).state_dict is Optimizer.state_dict:
            return None
        custom = member.state_dict()
        if custom.keys() == {"state", "param_groups"}:
            known = {id(value) for value in _leaves(dict(member.state))}
            if all(id(value) in known for value in _leaves(custom["state"])):
                return None
        self._refuse_if_sliced(member)
        return custom

    def _refuse_if_sliced(self, member: Optimizer) -> None:
        if self._sliced_by:
            raise UserError(
                f"{type(member).__name__} keeps state that only its own state_dict knows, which "
                f"cannot be put together from the slices of {self._sliced_by}.\nUse engine=ddp."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, custom in state.get("own", {}).items():
            place, _, inner = name.partition(".")
            member = getattr(self._members[place], inner) if inner else self._members[place]
            self._refuse_if_sliced(member)
            groups, by_parameter = list(member.param_groups), member.state
            by_name = dict(by_parameter)
            member.load_state_dict(_with_objects_in_groups(custom, member.state_dict()))
            # Loading makes new groups and a new state, and others hold on to the old ones.
            for number, group in enumerate(groups):
                group.update(member.param_groups[number])
                member.param_groups[number] = group
            if member is not self._optimizer and member.state is not by_parameter:
                by_parameter.update(member.state)
                member.state = by_parameter
            member.state.update(by_name)
        self._attributes.load_state_dict(state.get("attributes", {}))
        self._optimizer.state.update(moved_to(self._device, state.get("shared", {})))


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, Mapping):
        return [value]
    return [leaf for item in value.values() for leaf in _leaves(item)]


def _without_objects_in_groups(state: Any) -> Any:
    """Functions and the like among a group's settings come from the constructor again."""
    if not isinstance(state, Mapping):
        return state
    return {
        key: [{k: v for k, v in group.items() if isinstance(v, _PLAIN)} for group in value]
        if key == "param_groups"
        else _without_objects_in_groups(value)
        for key, value in state.items()
    }


def _with_objects_in_groups(stored: Any, fresh: Any) -> Any:
    if not isinstance(stored, Mapping) or not isinstance(fresh, Mapping):
        return stored
    return {
        key: [new | old for new, old in zip(fresh[key], value, strict=True)]
        if key == "param_groups"
        else _with_objects_in_groups(value, fresh.get(key))
        for key, value in stored.items()
    }

"""Applying `freeze` and `param_groups` to the plain model, before any sharding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.checks import from_text
from ..config.schema import Node, PhaseSettings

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

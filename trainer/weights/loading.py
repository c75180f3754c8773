"""Putting stored weights into a plain model."""

import itertools
import json
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...general_util.errors import UserError
from ...general_util.tensors import cpu_copy

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_LISTED = 8


def load_weights(
    model: nn.Module,
    entries: Iterable[tuple[str, Any]],
    source: Path,
    skip: Sequence[str] | None = None,
    take: Callable[[Tensor, Tensor], bool] | None = None,
) -> None:
    """Fill the model one tensor at a time, strictly. `skip` is init_skip, for initial weights.

    `take` may give a parameter its value in another way than by copying, and says if it has.
    """
    own = model.state_dict(keep_vars=True)
    held = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    unset, used = _unset_buffers(model), set[str]()
    problems: dict[str, str] = {}
    loaded, for_torch = set[int](), {}

    def is_skipped(name: str) -> bool:
        matching = {pattern for pattern in skip or () if fnmatchcase(name, pattern)}
        used.update(matching)
        return bool(matching)

    waiting = {name: value for name, value in own.items() if not is_skipped(name)}
    for name, value in entries:
        if is_skipped(name):
            continue
        if name in unset:
            owner, _, buffer = name.rpartition(".")
            setattr(model.get_submodule(owner), buffer, value.clone())
        elif name not in waiting:
            problems[name] = f"the model has no {name}"
        elif _is_plain(target := waiting.pop(name), held) and target.shape == value.shape:
            if skip is not None and id(target) in loaded and not target.equal(value.to(target)):
                problems[name] = f"{name} is tied to another weight here, and differs from it there"
            if not (take and isinstance(target, nn.Parameter) and take(target, value)):
                target.detach().copy_(value)
            loaded.add(id(target))
        else:
            # A module may keep what it is given, and the mapped file may change later.
            for_torch[name] = value if take else cpu_copy(value)
    # Extra state, lazy layers, and modules that resize or convert what they load.
    try:
        if for_torch:
            model.load_state_dict(for_torch, strict=False)
    except RuntimeError:
        resized = [
            n for n in for_torch if _is_plain(own[n], held) and own[n].shape != for_torch[n].shape
        ]
        if not resized:
            raise
        for name in resized:
            problems[name] = (
                f"{name} is {list(for_torch[name].shape)} there and {list(own[name].shape)} here"
            )
    for name, value in waiting.items():
        # Files often leave out a tied weight's second name, BatchNorm's counter and extra state.
        if id(value) not in loaded and not name.endswith(("num_batches_tracked", "_extra_state")):
            problems[name] = f"{name} is missing"
    if unused := [pattern for pattern in skip or () if pattern not in used]:
        raise UserError(
            f"init_skip has the pattern {unused[0]}, which matches no name in the model or in "
            f"{source}.\nFor a whole module, write NAME.*"
        )
    if problems:
        raise _mismatch(problems, source, skip)


def _is_plain(value: Any, held: set[int]) -> bool:
    return id(value) in held and not nn.parameter.is_lazy(value)


def _unset_buffers(model: nn.Module) -> set[str]:
    """Those that are registered as None, and filled in training."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is None and not name.endswith(_STATISTICS)
    }


def _mismatch(problems: dict[str, str], source: Path, skip: Sequence[str] | None) -> UserError:
    listed = "; ".join(list(problems.values())[:_LISTED])
    more = f", and {len(problems) - _LISTED} more" if len(problems) > _LISTED else ""
    advice = "Choose the model, and the data, that they were trained with."
    patterns = dict.fromkeys(f"{n.rpartition('.')[0]}.*" if "." in n else n for n in problems)
    if skip is not None and len(patterns) <= _LISTED:
        override = f"init_skip={json.dumps([*skip, *patterns], separators=(',', ':'))}"
        advice = f"To leave these at their initial values, add {shlex.quote(override)}"
    return UserError(f"the weights in {source} do not fit the model: {listed}{more}.\n{advice}")


def under_own_names(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Without the prefix that all names share, such as DDP's `module.` or a wrapper's `net.`."""
    own = set(model.state_dict())
    if not any("_orig_mod." in name for name in own):  # torch.compile adds it at any depth.
        weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    shared = os.path.commonprefix(list(weights))  # noqa: RUF071 (these are no paths)
    cuts = [0, *(place + 1 for place, letter in enumerate(shared) if letter == ".")]
    cut = max(cuts, key=lambda cut: sum(name[cut:] in own for name in weights))
    return {name[cut:]: value for name, value in weights.items()}

"""Building the user's callbacks."""

import inspect
from typing import Any

from ...general_util.accelerator import CPU
from ...general_util.errors import UserError
from ..config.schema import Settings
from ..targets.build import build
from ..training.hooks import Callback
from .task import named_nodes


def build_callbacks(settings: Settings, is_strict: bool) -> dict[str, Callback]:
    callbacks = {}
    for name, node in named_nodes(settings.callbacks, "callbacks").items():
        CPU.seed_everything(settings.seed)
        callbacks[name] = callback = build(node, f"callbacks.{name}")
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks.{name} is no anyrank.Callback.\nMake it a subclass of that."
            )
        saves, loads = (
            getattr(type(callback), m) is not getattr(Callback, m)
            for m in ("state_dict", "load_state_dict")
        )
        if saves != loads:
            raise UserError(
                f"callbacks.{name} needs both state_dict and load_state_dict, or neither."
            )
        if is_strict and (hook := _uncalled_hook(callback)):
            raise UserError(
                f"callbacks.{name} has {hook}, which is no hook of anyrank's and is never called."
                "\nName it on_start, after_step, after_evaluation or on_end, or call it from one."
            )
    return callbacks


def _uncalled_hook(callback: Callback) -> str | None:
    """A method with a name such as Lightning's on_epoch_end, which the class itself never uses."""
    kinds = [kind for kind in type(callback).__mro__ if issubclass(kind, Callback)]
    members = [item for kind in kinds for item in vars(kind).items()]
    methods = [(name, inspect.unwrap(own)) for name, own in members if inspect.isfunction(own)]
    codes, used = [method.__code__ for _, method in methods], set[Any]()
    while codes:
        code = codes.pop()
        used.update(code.co_names, (own for own in code.co_consts if isinstance(own, str)))
        codes += filter(inspect.iscode, code.co_consts)
    hooks = (name for name, _ in methods if name.startswith(("on_", "after_", "before_")))
    return next((name for name in hooks if not hasattr(Callback, name) and name not in used), None)

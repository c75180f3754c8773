"""Building what a `_target_` names, with errors that name the config key."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from ...general_util.errors import UserError, suggestion
from ..config.schema import Node

_NOT_ARGUMENTS = ("name", "_target_", "_partial_", "_convert_", "_recursive_")


def locate(node: Node, key: str) -> Callable[..., Any]:
    """The class or function. An error inside the user's module keeps its traceback."""
    target = str(node["_target_"])
    parts = target.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:cut])
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            continue
        for part in parts[cut:]:
            if not hasattr(found, part):
                public = [name for name in dir(found) if not name.startswith("_")]
                advice = suggestion(part, public) if public else "Check the name."
                raise UserError(f"{key}._target_={target}: {module} has no {part}.\n{advice}")
            found = getattr(found, part)
        if not callable(found):
            raise UserError(f"{key}._target_={target} is no class or function.\nName one.")
        return found
    raise UserError(
        f"{key}._target_={target}: there is no module {parts[0]}.\n"
        "Write module.Name, and run from the folder that holds the module, or install it."
    )


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def arguments_of(node: Node, key: str) -> dict[str, Any]:
    """The node's arguments, with any nested `_target_` built."""
    # A group's `name` names runs; `build` passes it on only where it is asked for.
    skipped = _NOT_ARGUMENTS[1:] if key.startswith("data.") else _NOT_ARGUMENTS
    arguments = {name: value for name, value in node.items() if name not in skipped}
    for name, value in arguments.items():
        if "_target_" in repr(value):
            try:
                arguments[name] = instantiate(value, _convert_="all")
            except InstantiationException as error:
                raise UserError(f"cannot build {key}.{name}: {error}") from error
    return arguments


def check_arguments(
    function: Callable[..., Any], key: str, positional: Sequence[Any], arguments: Node
) -> None:
    parameters = parameters_of(function)
    try:
        if parameters:
            inspect.signature(function).bind(*positional, **arguments)
    except TypeError as error:
        unknown = [name for name in arguments if name not in parameters]
        advice = f"Add it as +{key}.NAME=VALUE."
        if unknown and "unexpected" in str(error):
            advice = suggestion(unknown[0], parameters)
        raise UserError(f"{key}._target_ cannot be called: {error}.\n{advice}") from error


def build(node: Node, key: str, *positional: Any, **offered: Any) -> Any:
    """Call the target with the node's arguments, and those of `offered` that it asks for."""
    function, arguments = locate(node, key), arguments_of(node, key)
    parameters = parameters_of(function)
    usable = {name: value for name, value in offered.items() if value is not None}
    if node.get("name", "custom") != "custom":
        usable["name"] = node["name"]
    arguments = {name: usable[name] for name in usable if name in parameters} | arguments
    check_arguments(function, key, positional, arguments)
    try:
        return function(*positional, **arguments)
    except (ValueError, TypeError) as error:
        # From our code or torch's, these mean a bad setting. A user's own keep their traceback.
        if str(node["_target_"]).startswith(("anyrank.", "torch.", "torchvision.")):
            raise UserError(f"{key}: {error}.\nChange the {key} settings.") from error
        raise

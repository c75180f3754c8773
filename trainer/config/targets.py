"""Importing and building what a config names, with errors that name the key."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...general_util import UserError, suggestion
from ...general_util.user_code import note_sources
from .checks import from_text
from .identity import LABEL, LABELLED_GROUPS
from .overrides import escaped
from .secrets import revealed
from .tree import Node, leaves

# From our code or torch's, these mean a bad setting. A user's own errors keep their traceback.
_LIBRARIES, _BAD_SETTING = ("anyrank.", "torch.", "torchvision."), (ValueError, TypeError)
# Endings of the keys that hold a function, which anyrank calls later.
_FUNCTIONS = ("collate", "transform", "scheduler")
_NO_MODULE = "Name it as an import would, and run from the folder that holds it, or install it."
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Passed(NamedTuple):
    """An object that a Python program has given in place of a target."""

    value: Any
    make: Callable[[], Any]


OBJECT_PINS = ("model.weights", "model.attributes", "task.attributes")
"""The keys that hold checksums of such objects."""
passed: dict[str, Passed] = {}
"""By their keys, while a call from Python uses them."""


def is_object(target: object) -> bool:
    return str(target).startswith("<object ")


def how_to_name(key: str) -> str:
    return (
        f"Put its class or function in a module, and train with {key.partition('.')[0]}=custom "
        f"{key}._target_=module.Name, and +{key}.ARGUMENT=VALUE for its arguments."
    )


def keys_bound_to_process(config: Node) -> list[str]:
    """Those of objects, and of what a script or a notebook defines."""
    named = ((key, str(value)) for key, value in leaves(config) if key.endswith("._target_"))
    keys = (key for key, name in named if is_object(name) or name.startswith("__main__."))
    return [key.removesuffix("._target_") for key in keys]


def import_modules(names: Any) -> None:
    """What `imports` lists."""
    if isinstance(names, str) or not isinstance(names, Sequence | None):
        raise UserError(f"imports must be a list, not {names!r}.\nWrite imports=[{names}]")
    for name in names or ():
        if not _imported(str(name)):
            raise UserError(f"imports: there is no module {name}.\n{_NO_MODULE}")


def _imported(name: str) -> Any:
    """None if there is no such module. An error inside the module keeps its traceback."""
    try:
        return importlib.import_module(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise


def locate(node: Node, key: str) -> Callable[..., Any]:
    """The class or function."""
    if not (target := str(node.get("_target_") or "")):
        raise UserError(f"{key}._target_ is not set.\nName a class or function, as module.Name.")
    if is_object(target):
        if key not in passed:
            raise UserError(
                f"{key} was passed to anyrank.train as {target}, which cannot be rebuilt here.\n"
                f"{how_to_name(key)} Or repeat that call, and use the run that it returns."
            )
        return value if inspect.isroutine(value := passed[key].value) else type(value)
    parts, known_modules = target.split("."), len(sys.modules)
    for cut in range(len(parts) - 1, 0, -1):
        if found := _imported(module := ".".join(parts[:cut])):
            break
    else:
        raise UserError(f"{key}._target_={target}: there is no module {parts[0]}.\n{_NO_MODULE}")
    if len(sys.modules) > known_modules:
        note_sources()
    for part in parts[cut:]:
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            advice = suggestion(part, public) if public else "Check the name."
            advice = how_to_name(key) if module == "__main__" else advice
            raise UserError(f"{key}._target_={target}: {module} has no {part}.\n{advice}")
        found = getattr(found, part)
    if not callable(found):
        raise UserError(f"{key}._target_={target} is no class or function.\nName one.")
    return found


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def arguments_of(node: Node, key: str) -> dict[str, Any]:
    """The node's named arguments, with any nested `_target_` built."""
    _refuse_args(node, key)
    return dict(_instantiate_partial(node, key, {}).keywords)


def offers_taken(node: Node, key: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that the target asks for and the node leaves open."""
    parameters = {} if is_object(node.get("_target_")) else parameters_of(locate(node, key))
    by_position = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    given = {*node, *by_position[: len(node.get("_args_") or ())]}
    return {
        name: value
        for name, value in offered.items()
        if value is not None and name in parameters and name not in given
    }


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


def build(node: Node, key: str, /, *positional: Any, **offered: Any) -> Any:
    """Call the target with the node's arguments, and those of `offered` that it asks for.

    `_partial_: true` leaves the last arguments to anyrank. So an optimizer or a model is still
    built here, and a collate function, a transform or a schedule is returned uncalled.
    """
    if positional and not node.get("_partial_"):
        _refuse_args(node, key)
    # Hydra would turn lists and dicts into its own containers, so it never sees anyrank's objects.
    bound, taken = _instantiate_partial(node, key, offered), offers_taken(node, key, offered)
    if node.get("_partial_") and key.endswith(_FUNCTIONS) and not positional:
        return partial(bound.func, *bound.args, **taken, **bound.keywords)
    check_arguments(bound.func, key, [*bound.args, *positional], taken | bound.keywords)
    try:
        return bound(*positional, **taken)
    except _BAD_SETTING as error:
        if str(node["_target_"]).startswith(_LIBRARIES):
            raise UserError(f"{key}: {error}.\nChange the {key} settings.") from error
        raise


def _refuse_args(node: Node, key: str) -> None:
    if node.get("_args_"):
        raise UserError(
            f"{key}._args_ would take the place of the arguments that anyrank passes.\n"
            f"Name each value instead, as +{key}.NAME=VALUE."
        )


def _instantiate_partial(node: Node, key: str, offered: Mapping[str, Any]) -> partial[Any]:
    # The command line imports this module, and `anyrank status` starts without Hydra.
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if is_object(node.get("_target_")):
        locate(node, key)  # It refuses one that this process lacks.
        return partial(passed[key].make)
    prepared = _prepare(revealed(node, key), key, offered)
    try:
        # Hydra resolves the node, and then each value again as it reads it.
        return instantiate({"_convert_": "all", **escaped(escaped(prepared)), "_partial_": True})
    except InstantiationException as error:
        cause = error.__cause__ or error
        # The first frame is Hydra's call of a nested target. Wrong arguments fail right there.
        inside = cause.__traceback__ and cause.__traceback__.tb_next
        module = inside.tb_frame.f_globals.get("__name__", "") if inside else "hydra."
        is_setting = module.startswith(_LIBRARIES) and isinstance(cause, _BAD_SETTING)
        if is_setting or module.startswith("hydra."):
            place = ".".join([key, *str(error).split("\nfull_key: ")[1:2]])
            raise UserError(f"cannot build {place}: {cause}\nChange its settings.") from error
    raise cause


def _prepare(node: Node, key: str, offered: Mapping[str, Any]) -> Node:
    """The node for Hydra: without a label, and with numbers where the target asks for them."""
    function = locate(node, key)
    prepared = {name: value for name, value in node.items() if name != LABEL}
    is_labelled = "name" in node and (key in LABELLED_GROUPS or LABEL in node)
    is_ours = node.get(LABEL) == "anyrank" or node.get("name") == "custom"
    if is_labelled and (is_ours or not _takes_name(function)):
        del prepared["name"]
    for name, parameter in parameters_of(function).items():
        if name in prepared and _needs_number(parameter):
            is_list = isinstance(value := prepared[name], list)
            prepared[name] = list(map(from_text, value)) if is_list else from_text(value)
    if node.get("_recursive_") is False:
        return {"_convert_": "none", **prepared}  # Its nodes arrive as Hydra's DictConfig.
    return {name: _nested(value, f"{key}.{name}", offered) for name, value in prepared.items()}


def _nested(value: Any, key: str, offered: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_nested(item, f"{key}.{index}", offered) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _nested(item, f"{key}.{name}", offered) for name, item in value.items()}
    # A copy of the model's node, from ${model}, is built as the model is.
    return build(value, key, **offered) if LABEL in value else _prepare(value, key, offered)


def _takes_name(function: Callable[..., Any]) -> bool:
    """Also through the **kwargs that a class hands on to its base."""
    bases = function.__mro__[1:] if inspect.isclass(function) else ()
    for candidate in (function, *(vars(b)["__init__"] for b in bases if "__init__" in vars(b))):
        parameters = parameters_of(candidate)
        if "name" in parameters or all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            return "name" in parameters
    return False


def _needs_number(parameter: inspect.Parameter) -> bool:
    """By its annotation, or else its default. ${oc.env:N} always gives text."""
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, int | float)
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    return bool(words & {"int", "float", "bool"}) and not words & {"str", "Any", "Literal"}

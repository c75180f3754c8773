"""`anyrank keys`: the keys' meanings, for a terminal or as a JSON Schema for editors."""

import json
import shutil
import textwrap
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ...general_util.errors import UserError
from ..config.keys import catalogue, hint_for, search
from ..config.recipe import AUTO_KEYS
from ..config.schema import Node, key_info

_JSON_TYPES = {
    int: ["integer"],
    float: ["number"],
    bool: ["boolean"],
    str: ["string", "number"],
    list: ["array"],
    NoneType: ["null"],
}
# Text that stands for another type: an interpolation, ???, or what YAML 1.1 and 1.2 read apart.
_STAND_IN = r"\$\{|^(\?\?\?|yes|no|on|off|[-+]?[\d_.]+([eE][-+]?\d+)?)$"


def keys(words: list[str], schema: bool) -> str:
    if schema:
        return json.dumps(json_schema(), indent=2)
    if not (found := search(word := " ".join(words))):
        raise UserError(f"no key has {word} in its name or meaning.\n{hint_for(word)}")
    width, entries = min(shutil.get_terminal_size().columns, 100), []
    for key in found:
        must_be = key_info(key.name).rule.get("must_be")
        facts = [f"Default: {key.default}."] if key.default else []
        facts += [f"Values: {must_be}."] if must_be else []
        lines = [key.name]
        for text in (key.meaning, " ".join(facts)):
            lines += textwrap.wrap(text, width - 4, break_on_hyphens=False, break_long_words=False)
        entries.append("\n    ".join(lines))
    return "\n\n".join(entries)


def json_schema() -> Node:
    """For a file that begins with `# @package _global_`."""
    schema = _group_schema("")
    schema["properties"] |= {"defaults": {"type": "array"}, "hydra": {"type": "object"}}
    del schema["properties"]["experiment"], schema["properties"]["debug"]
    # A schedule with a _target_ takes that target's arguments.
    scheduler = schema["properties"]["scheduler"]
    closed = {"additionalProperties": scheduler.pop("additionalProperties")}
    closed["properties"] = dict.fromkeys(scheduler["properties"], True)
    scheduler |= {"if": {"required": ["_target_"]}, "else": closed}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", **schema}


def _group_schema(key: str) -> Node:
    """The keys below this one. Only a group of anyrank's own settings has no others."""
    prefix = f"{key}." if key else ""
    below = (k.removeprefix(prefix) for k in catalogue() if k.startswith(prefix) and "=" not in k)
    names = dict.fromkeys(rest.partition(".")[0] for rest in below)
    properties = {name: _key_schema(prefix + name) for name in names}
    is_open = key and not is_dataclass(key_info(key).kind)
    return {"properties": properties, "additionalProperties": bool(is_open)} if names else {}


def _key_schema(key: str) -> Node:
    info, entry = key_info(key), catalogue().get(key)
    schema: Node = {"description": f"{entry.meaning} Default: {entry.default}."} if entry else {}
    pattern = f"{_STAND_IN}|^auto$" if key in AUTO_KEYS else _STAND_IN
    if options := info.rule.get("options"):
        options = [*options, None] if NoneType in get_args(info.hint) else options
        return schema | {"anyOf": [{"enum": options}, {"type": "string", "pattern": pattern}]}
    return schema | _typed(float if key == "optimizer.lr" else info.hint, key, pattern)


def _typed(hint: Any, key: str, pattern: str) -> Node:
    if hint in (None, Any, object):  # A target's argument, which only that target can judge.
        return _group_schema(key)
    hints = get_args(hint) if isinstance(hint, UnionType) else [hint]
    types = [name for h in hints for name in _JSON_TYPES.get(get_origin(h) or h, ["object"])]
    schema: Node = {} if "string" in types else {"pattern": pattern}
    for item in (get_args(h)[0] for h in hints if get_origin(h) is list):
        schema["items"] = _typed(item, key, pattern)
    if "object" in types:
        schema |= _group_schema(key)
    return {"type": list(dict.fromkeys([*types, "string"])), **schema}

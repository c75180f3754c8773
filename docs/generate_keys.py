"""Writes keys.md, the reference, and the JSON Schema for editors, from keys.yaml and conf/."""

import json
import re
from dataclasses import is_dataclass
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from anyrank.trainer.commands.keys import SCHEMA
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.identity import defines_experiment, flatten
from anyrank.trainer.config.keys import Key, catalogue
from anyrank.trainer.config.schema import Node, key_info

PAGE = Path(__file__).parent / "reference/keys.md"
OPENING = """\
<!-- Written by docs/generate_keys.py. Edit trainer/config/keys.yaml instead. -->

# All keys

```sh
anyrank keys accumulation    # search this page from a terminal
anyrank train --cfg job      # the values that a command would use
anyrank keys --schema        # a JSON Schema, with which an editor completes and checks your files
```

Set a key on the command line, as in `optimizer.lr=0.01`, or in an experiment's file. `data=table`
chooses an option of a group, and a key whose default names options exists only with those. A key
that begins with `+` needs that plus on the command line, and none in a file.

A key that is *fixed for a run* defines the experiment, so resuming with another value is refused.
To change it, use `anyrank fork` or start a new run. You may change any other key when you resume,
but the data's content must stay the same."""
RECIPE = ("optimizer.lr", "trainer.batch_size", "trainer.max_epochs", "trainer.clip_grad_norm")
AUTO_KEYS = ("trainer.batch_size", "trainer.max_epochs", "trainer.final_weights")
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


def recipe_of(model: str) -> str:
    composer = Composer()
    config = flatten(composer.resolve(composer.compose([model, "data=mnist"])))
    choices = [f"`{group}={config[f'{group}.name']}`" for group in ("optimizer", "scheduler")]
    values = [f"`{key}={config[key]}`" for key in RECIPE if config[key] is not None]
    return f"Its recipe is {', '.join(choices + values)}."


def with_code(default: str) -> str:
    if default.startswith("that of"):
        return default
    parts = (part.partition(" with ") for part in default.split("; "))
    return "; ".join(
        f"`{value}`{with_}" + ", ".join(f"`{name}`" for name in options.split(", ") if name)
        for value, with_, options in parts
    )


def entry(dotted: str, key: Key) -> str:
    if not key.default:
        recipe = f" {recipe_of(dotted)}" if re.match("model=(?!custom)", dotted) else ""
        return f"- **`{key.name}`**: {key.meaning}{recipe}"
    facts = [f"Default: {with_code(key.default)}."]
    if must_be := key_info(dotted).rule.get("must_be"):
        facts.append(f"Values: {must_be}.")
    is_fixed = defines_experiment(dotted) or dotted in ("experiment", "debug")
    if dotted != "run_dir":
        facts.append("*Fixed for a run.*" if is_fixed else "*May change on resuming.*")
    return f"### `{key.name}`\n\n{key.meaning}\n\n{' '.join(facts)}"


def page() -> str:
    sections = groupby(catalogue().items(), lambda item: item[1].section)
    entries = {title: [entry(*item) for item in items] for title, items in sections}
    links = [
        f"- [{title}](#{re.sub(r'[^a-z -]', '', title.lower()).replace(' ', '-')})"
        for title in entries
    ]
    blocks = [OPENING, "\n".join(links)]
    for title, texts in entries.items():
        blocks += [f"## {title}", *texts]
    return "\n\n".join(blocks) + "\n"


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


def contents() -> dict[Path, str]:
    return {PAGE: page(), SCHEMA: json.dumps(json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")

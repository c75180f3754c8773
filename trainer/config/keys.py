"""The catalogue of keys: their meanings from keys.yaml, and their defaults from conf/."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .limits import load_yaml
from .tree import Node, walk

BUILT_IN = Path(__file__).resolve().parents[2] / "conf"


class Key(NamedTuple):
    name: str
    """As it is typed: `seed`, `+task.loss`, or an option such as `data=table`."""
    section: str
    meaning: str
    default: str
    """In words, since it may depend on an option. An option has none."""


@cache
def base_config() -> Node:
    return load_yaml((BUILT_IN / "config.yaml").read_text(encoding="utf-8"))


@cache
def options_of(group: str) -> dict[str, Node]:
    """What the file of each built-in option declares in its own group, by dotted key."""
    options = {}
    for path in sorted((BUILT_IN / group).glob("*.yaml")):
        content = load_yaml(text := path.read_text(encoding="utf-8"))
        own = content.get(group) if text.startswith("# @package _global_") else content
        options[path.stem] = dict(walk(own, group, into=dict))
    return options


@cache
def declared_by(key: str) -> Node:
    """The built-in options that declare a dotted key, with its value in each."""
    options = options_of(key.partition(".")[0]) if "." in key else {}
    return {option: keys[key] for option, keys in options.items() if key in keys}


@cache
def catalogue() -> dict[str, Key]:
    """By dotted key, or by GROUP=OPTION."""
    common = dict(walk(base_config(), into=dict))
    for choice in base_config()["defaults"]:
        common |= choice if isinstance(choice, dict) else {}
    keys, path = {}, Path(__file__).with_suffix(".yaml")
    for section, meanings in load_yaml(path.read_text(encoding="utf-8")).items():
        for written, meaning in meanings.items():
            name, _, value = written.partition("=")
            if value in options_of(name):
                keys[written] = Key(written, section, meaning, "")
            else:
                key = name.lstrip("+").replace("[]", "")
                keys[key] = Key(name, section, meaning, value or _default_of(key, common))
    return keys


def _default_of(key: str, common: Node) -> str:
    def shown(value: Any) -> str:
        value = None if isinstance(value, dict) else value  # A _target_ that is yet to be named.
        return value if isinstance(value, str) else json.dumps(value)

    group, options = key.partition(".")[0], defaultdict(list)
    for option, value in declared_by(key).items():
        options[shown(value)].append(option)
    if options and key in (f"{group}.name", f"{group}._target_"):
        return f"that of the chosen {group}"
    parts = [f"{value} with {group}={', '.join(names)}" for value, names in options.items()]
    return "; ".join([shown(common.get(key)), *parts] if key in common or not parts else parts)


def search(word: str) -> list[Key]:
    """Those that have it in their name come first, and then those that mention it earliest."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_.+-]+", " ", text.lower()).replace("iz", "is")

    def place(key: Key) -> int:
        return 0 if word in plain(f" {key.name}") else plain(f" {key.meaning}").find(word)

    word = plain(word)
    return sorted((key for key in catalogue().values() if place(key) >= 0), key=place)


def explained(message: str, key: str) -> str:
    """An error about a key or a group, followed by what the manual says of it."""
    return f"{message}\n{key}: {catalogue()[key].meaning}" if key in catalogue() else message


def hint_for(key: str, present: Collection[str] = ()) -> str:
    """What to write in place of a key that the config, whose keys are `present`, does not have."""
    known, name = catalogue(), key.rpartition(".")[2]
    if options := declared_by(key):
        return f"It comes with {key.partition('.')[0]}={' or '.join(options)}."
    # In order of preference: the same name in any group, a slip, a longer name or a synonym.
    is_added = any(known[k].name[0] == "+" for k in known.keys() & {key, key.partition(".")[0]})
    near = [f"+{key}"] if is_added else []
    near += [other for other in [*present, *known] if other.rpartition(".")[2] == name]
    near += get_close_matches(key, present or known, n=1, cutoff=0.8)
    near += [found.name for found in search(f" {name}") if found.default]
    near += get_close_matches(key, known, n=1, cutoff=0.7)
    return f"Did you mean {near[0]}?" if near else "Search the keys with: anyrank keys WORD."

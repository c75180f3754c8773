"""How large a config may be, and reading YAML within that. PyYAML has no guard of its own."""

from typing import Any

import yaml

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_CHARACTERS = 4 * 2**20
MAX_INTERPOLATIONS = 3_000
TOO_DEEP = f"it nests over {MAX_DEPTH} levels deep"

_FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_yaml(text: str, loader: Any = _FAST_LOADER, max_values: int = MAX_VALUES) -> Any:
    """Raises ValueError for a document over the limits, and YAMLError for an invalid one."""
    count_values(text, max_values)

    class Loader(loader):
        pass

    def number_or_time(self: Any, node: yaml.ScalarNode) -> Any:
        # YAML 1.1 reads 4:00:00 in base 60, as 14400. Nobody means that.
        return node.value if ":" in node.value else loader.yaml_constructors[node.tag](self, node)

    for kind in ("int", "float"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", number_or_time)
    return yaml.load(text, Loader)


def count_values(text: str, max_values: int = MAX_VALUES) -> int:
    """The keys and values of a document with its aliases expanded, without expanding them."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # Values, characters and depth.
    parents: list[tuple[str | None, int, int]] = []  # The anchor, and the counts at the start.
    depths = [0]  # Of the document and each open collection, as far as they have been read.
    for event in yaml.parse(text, _FAST_LOADER):
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == parent[0] for parent in parents):
                raise ValueError(f"its anchor &{event.anchor} includes itself")
            more_values, more_characters, depth = anchors.get(event.anchor, (0, 0, 0))
            values, characters = values + more_values, characters + more_characters
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values, characters))
            depths.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, first_value, first_character), depth = parents.pop(), depths.pop() + 1
            anchors[anchor] = values - first_value, characters - first_character, depth
            depths[-1] = max(depths[-1], depth)
        check_size(values, characters, len(parents) + depths[-1], max_values)
    return values


def check_size(values: int, characters: int, depth: int, max_values: int = MAX_VALUES) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if values > max_values:
        raise ValueError(f"it expands to over {max_values:,} keys and values")
    if characters > MAX_CHARACTERS:
        raise ValueError(f"it expands to over {MAX_CHARACTERS // 2**20} MiB of text")

"""How large a config may be, and reading YAML within that. PyYAML has no guard of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 25_000
TOO_DEEP = f"it nests over {MAX_DEPTH} levels deep"

_FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(content := file.read(2**20 + 1)) > 2**20:
            raise ValueError("it is over 1 MiB, too large for a config")
    return content


def load_yaml(text: str, loader: Any = _FAST_LOADER, max_values: int = MAX_VALUES) -> Any:
    """Raises ValueError for a document over the limits, and YAMLError for an invalid one."""
    count_values(text, max_values)

    class Loader(loader):
        """A subclass, so that other users of PyYAML keep its constructors."""

    def number_or_time(self: Any, node: yaml.ScalarNode) -> Any:
        # YAML 1.1 reads 4:00:00 in base 60, as 14400. Nobody means that.
        return node.value if ":" in node.value else loader.yaml_constructors[node.tag](self, node)

    for kind in ("int", "float"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", number_or_time)
    return yaml.load(text, Loader)


@dataclass
class Size:
    values: int = 0
    characters: int = 0
    interpolations: int = 0
    depth: int = 0

    def add(self, part: "Size", max_values: int = MAX_VALUES) -> None:
        """Raises ValueError once the sum is over a limit."""
        self.values += part.values
        self.characters += part.characters
        self.interpolations += part.interpolations
        self.depth = max(self.depth, part.depth)
        for amount, limit, problem in (
            (self.depth, MAX_DEPTH, TOO_DEEP),
            (self.values, max_values, "it expands to over {:,} keys and values"),
            (self.characters, 4 * 2**20, "it expands to over 4 MiB of text"),
            (self.interpolations, 3_000, "it takes over {:,} interpolations"),
        ):
            if amount > limit:
                raise ValueError(problem.format(limit))


def count_values(text: str, max_values: int = MAX_VALUES) -> int:
    """The keys and values of a document with its aliases expanded, without expanding them."""
    anchors: dict[str | None, Size] = {}
    unfinished: list[tuple[str | None, Size]] = [(None, Size())]  # The document and collections.
    for event in yaml.parse(text, _FAST_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            Size().add(Size(depth=len(unfinished)))
            unfinished.append((event.anchor, Size(values=1)))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, size = unfinished.pop()
            size.depth += 1
            anchors[anchor] = size
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = Size(1, len(event.value), event.value.count("${"))
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in unfinished):
                raise ValueError(f"its anchor &{event.anchor} includes itself")
            size = anchors.get(event.anchor, Size())
        else:
            continue
        unfinished[-1][1].add(size, max_values)
    return unfinished[0][1].values

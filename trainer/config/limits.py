"""How large a config may be, and reading YAML within that. PyYAML has no guard of its own."""

from pathlib import Path
from typing import Any

import yaml

from .tree import walk

MAX_DEPTH = 32
MAX_VALUES = 25_000
TOO_DEEP = f"it nests over {MAX_DEPTH} levels deep"

_FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(content := file.read(2**20 + 1)) > 2**20:
            raise ValueError("it is over 1 MiB, too large for a config")
    return content


def size_of(value: Any) -> int:
    """In values. A long text counts as several, and so does an interpolation, which is slow."""
    return 1 + len(value) // 200 + 8 * value.count("${") if isinstance(value, str) else 1


def load_yaml(text: str, loader: Any = _FAST_LOADER, max_values: int = MAX_VALUES) -> Any:
    """Raises ValueError for a document over the limits, and YAMLError for an invalid one."""
    _check_size(text, max_values)

    def number_or_time(self: Any, node: yaml.ScalarNode) -> Any:
        # YAML 1.1 reads 4:00:00 in base 60, as 14400. Nobody means that.
        return node.value if ":" in node.value else loader.yaml_constructors[node.tag](self, node)

    own = {f"tag:yaml.org,2002:{kind}": number_or_time for kind in ("int", "float")}
    subclass = type("Loader", (loader,), {"yaml_constructors": loader.yaml_constructors | own})
    content = yaml.load(text, subclass)
    # Aliases can nest deeper than the text does.
    if "*" in text and any(key.count(".") > MAX_DEPTH for key, _ in walk(content, numbered=True)):
        raise ValueError(TOO_DEEP)
    return content


def _check_size(text: str, max_values: int) -> None:
    """With its aliases expanded, without expanding them."""
    size, anchors, unfinished = 0, dict[str | None, int](), []
    for event in yaml.parse(text, _FAST_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, size))
            anchors[event.anchor] = max_values  # An alias within its own anchor never ends.
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            anchors[anchor] = size - before
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = size_of(event.value)
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            size += anchors.get(event.anchor, 0)
        if len(unfinished) > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if size > max_values:
            raise ValueError(f"it expands to over {max_values:,} keys and values")

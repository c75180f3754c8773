"""Hydra's grammar of overrides: reading it, writing Python's values in it, and hiding secrets.

Hydra is imported only where it is needed, since `anyrank status` starts without it.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ...general_util import UserError
from ...general_util.redaction import HIDDEN, is_distinctive, is_secret, may_hold_secret, remember
from .keys import BUILT_IN
from .secrets import Rules
from .tree import map_texts

if TYPE_CHECKING:
    from hydra.core.config_loader import ConfigLoader
    from hydra.core.override_parser.types import Override

Overrides = Iterable[str] | Mapping[str, Any]
# Values that may be meant as more than text: lists, quotes, sweeps, functions, several overrides.
_AMBIGUOUS = re.compile(r"""^\s*([\[{'"“‘=]|\w+\(.*\)\s*$)|,|\s\S*=|[\x00-\x1f]""")  # noqa: RUF001
_VARIABLE_WITH_DEFAULT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*,\s*['\"]?([^${}'\"]+)['\"]?\}")
_BY_NAME = Rules()


def parse_override(line: str, loader: "ConfigLoader") -> "Override":
    # A script with Windows line ends leaves a carriage return on each line's last word.
    line = line.removesuffix("\r")
    # No option declares task.weight, since a user's own task would inherit it.
    line = f"++{line}" if line.startswith("task.weight=") else line
    key, _, value = line.partition("=")
    if len(key) > 250:  # Hydra looks for a file of that name.
        raise UserError(f"the key {key[:40]}… has over 250 characters.\nWrite key=value.")
    if value.lower() == "null" and key.isidentifier() and (BUILT_IN / key).is_dir():
        raise UserError(f"{key} is a group, which cannot be null.\nTo leave it out, write '~{key}'")
    override = _parse(line, loader)
    if not override and value and not _AMBIGUOUS.search(value):
        override = _parse(f"{key}={literal(value)}", loader)  # Such as runs/lr=0.1 or données.
    if override:
        return override
    if line.count("[") > line.count("]"):
        advice = f"The shell splits a list at its spaces, so quote it whole: '{key}=[A, B]'"
    elif value:
        advice = f"Write key=value. If the value is plain text, write {quoted(line)}"
    else:
        advice = "Write key=value, such as data.path=FILE or data.root=FOLDER."
    raise UserError(f"cannot parse the override {line!r}.\n{advice}")


def _parse(line: str, loader: "ConfigLoader | None" = None) -> "Override | None":
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    with suppress(HydraException):
        return OverridesParser.create(loader).parse_overrides([line])[0]
    return None


def quoted(line: str) -> str:
    """An override with its value in quotes that survive the shell."""
    key, _, value = line.partition("=")
    return shlex.quote(f"{key}={literal(value, 'double')}")


def literal(value: Any, quote: str = "single") -> str:
    """A value in the grammar of overrides. A class or a function is written as its name."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if callable(value) and not name_of(value):
        raise UserError(
            f"the overrides have {value!r:.80}, which cannot be imported by a name.\nGive a "
            "class or function from the top level of a module or a notebook, with its arguments "
            "as further keys. Only model=, data= and task= take objects."
        )
    if callable(value):
        return literal(name_of(value))
    if isinstance(value, str | os.PathLike):
        return QuotedString(str(value), Quote[quote]).with_quotes()
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    return "null" if value is None else str(value)


def escaped(value: Any) -> Any:
    """Plain values for OmegaConf, in which a ${…} stays text."""
    return map_texts(value, lambda text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))


def hidden_words(words: Iterable[str], rules: Rules = _BY_NAME) -> list[str]:
    """Also keeps their secrets out of this process's messages from now on."""
    return [hidden_override(word, rules) if "=" in word else word for word in words]


def hidden_override(
    line: str, rules: Rules = _BY_NAME, stand_in: Callable[[str], str] = lambda _: HIDDEN
) -> str:
    """The override with `stand_in(text)` for each text that gives a secret away."""
    key, _, value = line.partition("=")
    if not (secrets := secrets_written_in(key.lstrip("+~"), _value_of(line, rules), rules)):
        return line
    if not all(secret in value for secret in secrets):  # One is written with escapes.
        remember(value)
        return f"{key}={stand_in(value)}"
    # A password such as "postgres" may also be the user's name, which would give it away.
    pattern = "|".join(
        f"(?<=:){re.escape(secret)}(?=@)"
        if f":{secret}@" in value and not is_distinctive(secret)
        else re.escape(secret)
        for secret in sorted(secrets, key=len, reverse=True)
    )
    return f"{key}={re.sub(pattern, lambda found: stand_in(found[0]), value)}"


def _value_of(line: str, rules: Rules) -> Any:
    """An override's value, or a list of its choices. Text, where parsing would show no more."""
    text = line.partition("=")[2]
    # Hydra's parser is slow, and a report reads the commands of thousands of runs.
    needs_parsing = re.search(r"""[,'"\\\[{(]""", text) and (rules.secret or may_hold_secret(line))
    if not (parsed := _parse(line) if needs_parsing else None):
        return text
    if parsed.is_choice_sweep():
        return list(parsed.sweep_iterator(parsed._convert_value))
    return None if parsed.is_sweep_override() else parsed.value()


def secrets_written_in(key: str, value: Any, rules: Rules = _BY_NAME) -> list[str]:
    """Those of a value that is not yet resolved, in which ${oc.env:TOKEN} gives nothing away."""
    found = [secret for _, secret in rules.found_in(value, key) if "${" not in secret]
    names = [key.rpartition(".")[2]]
    defaults = [] if rules.is_plain(key) else _VARIABLE_WITH_DEFAULT.findall(str(value))
    found += [text for name, text in defaults if any(is_secret(n, text) for n in [name, *names])]
    for secret in found:
        remember(secret)
    return found


def lines_of(overrides: Overrides, sweeps: bool = False) -> list[str]:
    """In Hydra's grammar. If it `sweeps`, a dict's list holds the values to try."""
    if not isinstance(overrides, Mapping):
        lines = overrides.split() if isinstance(overrides, str) else list(overrides)
        if hasattr(overrides, "columns") or not all(isinstance(line, str) for line in lines):
            raise UserError("overrides are a dict, or a list of key=value.\nPass data as data=.")
        return lines
    lines = []
    for key, value in (pair for item in overrides.items() for pair in _dotted(*item)):
        is_choice = sweeps and isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        lines.append(f"{key}={','.join(map(literal, value if is_choice else [value]))}")
    return lines


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A group's dict gives its option, and an override for each key. Deeper ones are merged."""
    if callable(value) and not key.endswith("_target_"):
        value = {"_target_": value}
    if not (key.isidentifier() and isinstance(value, Mapping)):
        yield f"++{key}" if _is_target(value) and key[0] not in "+~" else key, value
        return
    items = dict(value)
    is_own = _is_target(value) or _is_target(value.get("train"))
    if is_own and (BUILT_IN / key / "custom.yaml").exists():
        yield key, "custom"
    elif "name" in items and (BUILT_IN / key).is_dir():
        yield key, items.pop("name")
    for name, item in items.items():
        bare = name.lstrip("+~")
        sign = name.removesuffix(bare) or "++" * (_is_target(value) or key == "vars")
        yield from _dotted(f"{sign}{key}.{bare}", item)


def _is_target(value: Any) -> bool:
    return callable(value) or (isinstance(value, Mapping) and "_target_" in value)


def name_of(target: Any) -> str | None:
    """The shortest `_target_` that gives this very class or function, such as torch.optim.SGD."""
    parts = str(getattr(target, "__module__", None)).split(".")
    for module in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        with suppress(AttributeError, KeyError):
            if attrgetter(target.__qualname__)(sys.modules[module]) == target:
                return f"{module}.{target.__qualname__}"
    return None

"""Hydra's grammar of overrides: reading them, writing values in it, and hiding their secrets.

Hydra is imported only where it is needed, since `anyrank status` starts without it.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...general_util.errors import UserError
from ...general_util.redaction import HIDDEN, is_distinctive, is_secret, may_hold_secret, remember
from .secrets import Rules
from .tree import map_texts

if TYPE_CHECKING:
    from hydra.core.config_loader import ConfigLoader
    from hydra.core.override_parser.types import Override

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
    override = _parse(line, loader)
    if not override and value and not _AMBIGUOUS.search(value):
        override = _parse(f"{key}={literal(value)}", loader)  # Such as runs/lr=0.1 or données.
    if not override:
        advice = f" If the value is plain text, write {quoted(line)}" if value else ""
        raise UserError(f"cannot parse the override {line!r}.\nWrite key=value.{advice}")
    return override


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
    """A value in the grammar of overrides."""
    from hydra.core.override_parser.types import Quote, QuotedString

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

"""Secrets in what was typed: overrides, and the commands that runs record."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ...general_util.redaction import HIDDEN, is_distinctive, is_secret, may_hold_secret, remember
from .secrets import Rules

_DEFAULT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*,\s*['\"]?([^${}'\"]+)['\"]?\}")
_BY_NAME = Rules()


def secrets_written_in(key: str, value: Any, rules: Rules = _BY_NAME) -> list[str]:
    """Those of a value that is not yet resolved, in which ${oc.env:TOKEN} gives nothing away."""
    found = [secret for _, secret in rules.found_in(value, key) if "${" not in secret]
    names = [key.rpartition(".")[2]]
    defaults = [] if rules.is_plain(key) else _DEFAULT.findall(str(value))
    found += [text for name, text in defaults if any(is_secret(n, text) for n in [name, *names])]
    for secret in found:
        remember(secret)
    return found


def _secrets_of(line: str, rules: Rules) -> list[str]:
    key, _, text = line.partition("=")
    key, value = key.lstrip("+~"), text
    # Hydra's parser is slow, and a report reads the commands of thousands of runs.
    if re.search(r"""[,'"\\\[{(]""", text) and (rules.secret or may_hold_secret(line)):
        with suppress(HydraException):
            parsed = OverridesParser.create().parse_overrides([line])[0]
            if parsed.is_choice_sweep():
                choices = list(parsed.sweep_iterator(parsed._convert_value))
                return secrets_written_in(key, choices, rules)
            return (
                [] if parsed.is_sweep_override() else secrets_written_in(key, parsed.value(), rules)
            )
    return secrets_written_in(key, value, rules)


def hidden_override(
    line: str, rules: Rules = _BY_NAME, stand_in: Callable[[str], str] = lambda _: HIDDEN
) -> str:
    """The override with `stand_in(text)` for each text that gives a secret away."""
    key, _, value = line.partition("=")
    if not (secrets := _secrets_of(line, rules)):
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


def hidden_words(words: Iterable[str], rules: Rules = _BY_NAME) -> list[str]:
    """Also keeps their secrets out of this process's messages from now on."""
    return [hidden_override(word, rules) if "=" in word else word for word in words]

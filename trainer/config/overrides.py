"""Hydra's grammar of overrides: reading them as people type them, and writing values in it."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from ...general_util.errors import UserError
from ...general_util.redaction import HIDDEN, is_distinctive, is_secret, may_hold_secret, remember
from .secrets import Rules

# Secrets in what was typed: overrides, and the commands that runs record.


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


_MAX_KEY_LENGTH = 250  # Hydra looks for a file of that name.
# Values that may be meant as more than text: lists, quotes, sweeps, functions, several overrides.
_AMBIGUOUS = re.compile(r"""^\s*([\[{'"“‘=]|\w+\(.*\)\s*$)|,|\s\S*=|[\x00-\x1f]""")  # noqa: RUF001


def parse_overrides(lines: Sequence[str], loader: ConfigLoader) -> list[Override]:
    hidden_words(lines)  # An error may quote any of them.
    parser = OverridesParser.create(loader)
    # A script with Windows line ends leaves a carriage return on each line's last word.
    return [_parse(line.removesuffix("\r"), parser) for line in lines if line != "\r"]


def _parse(line: str, parser: OverridesParser) -> Override:
    key, _, value = line.partition("=")
    if len(key) > _MAX_KEY_LENGTH:
        raise UserError(
            f"the override {key[:40]}… has a key of over {_MAX_KEY_LENGTH} characters.\n"
            "Write key=value."
        )
    try:
        return parser.parse_overrides([line])[0]
    except OverrideParseException as error:
        if value and not _AMBIGUOUS.search(value):
            with suppress(OverrideParseException):  # Text such as runs/lr=0.1 or données.
                return parser.parse_overrides([f"{key}={literal(value)}"])[0]
        advice = f" If the value is plain text, write {quoted(line)}" if value else ""
        raise UserError(f"cannot parse the override {line!r}.\nWrite key=value.{advice}") from error


def quoted(line: str) -> str:
    """An override with its value in quotes that survive the shell."""
    key, _, value = line.partition("=")
    return shlex.quote(f"{key}={QuotedString(value, Quote.double).with_quotes()}")


def literal(value: Any) -> str:
    """A value in the grammar of overrides."""
    if isinstance(value, str | os.PathLike):
        return QuotedString(str(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    return "null" if value is None else str(value)


def allow_deleting_nulls(cfg: DictConfig, overrides: Sequence[Override]) -> None:
    """Hydra takes a null key for a missing one and refuses ~key, so such a key gets a value."""
    for override in overrides:
        if override.is_delete() and override.value() is None:
            key = override.key_or_group
            if OmegaConf.select(cfg, key, default=0, throw_on_resolution_failure=False) is None:
                OmegaConf.update(cfg, key, "removed")

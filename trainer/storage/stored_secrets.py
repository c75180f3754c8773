"""Keeping the secrets that earlier releases stored in a run from spreading."""

import re
import shlex
from contextlib import suppress

from ...general_util.redaction import is_secret, may_hold_secret, redacted
from ..config.schema import Node
from ..config.secret_overrides import hidden_words
from ..config.secrets import Rules, hidden, leaves
from .record import Record

_FROM_VARIABLE = re.compile(r"[\s'+]([\w.]{1,250})=[^=$]{0,256}\$\{oc\.env:(\w+)")


def hide_stored_secrets(record: Record, config: Node) -> None:
    """Changes both as they were read. The config keeps its values, since the run may need them."""
    attempts = [attempt for attempt in record.attempts if isinstance(attempt, dict)]
    for attempt in attempts:
        if isinstance(command := attempt.get("command"), str) and may_hold_secret(command):
            if keys := _keys_read_from_secrets(command, config):
                config["secret_keys"] = list(dict.fromkeys([*Rules.of(config).secret, *keys]))
            with suppress(ValueError):
                words = shlex.split(command)
                if (shown := hidden_words(words, Rules.of(config))) != words:
                    attempt["command"] = shlex.join(shown)
        settings = attempt.get("settings")
        if isinstance(settings, dict) and may_hold_secret(str(settings.get("engine"))):
            shown_config = hidden(settings | {"plain_keys": config.get("plain_keys")})
            settings["engine"] = shown_config["engine"]
    if record.error:
        hidden(config)  # Learns which texts to leave out.
        record.error = redacted(record.error)


def _keys_read_from_secrets(command: str, config: Node) -> list[str]:
    """Only the command tells of a secret under an innocent key. URLs give theirs away."""
    variables = dict(_FROM_VARIABLE.findall(command))
    return [
        key
        for key, value in (leaves(config) if variables else ())
        if is_secret(variables.get(key, ""), value) and not re.search("<secret|://", str(value))
    ]

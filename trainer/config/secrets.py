"""Secrets in a config. Each is replaced by a mark, which names the variable that has its value.

Whatever is stored, shown or compared holds the marks. Only a target that is built gets the values.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, count
from typing import Any

from ...general_util import UserError, redaction
from .data_sources import PATH_KEYS
from .tree import Node, leaves, map_leaves, map_texts

MARK = re.compile(r"<secret (?:(?P<part>[1-9]\d?) of )?\$(?P<variable>\w+)>", re.ASCII)
"""`<secret $HF_TOKEN>`, or `<secret 1 of $DATABASE_URL>` for the password within a variable."""
_MARK_OR_HIDDEN = re.compile(f"{MARK.pattern}|{redaction.HIDDEN}")
# anyrank itself opens or imports what these name.
_OPENED = ("run_dir", "init_from", "data.root", *(f"data.{key}" for key in PATH_KEYS))
_PLAIN = (*_OPENED, "engine.config_file", "*_target_", "*_label_")
_LISTS = ("secret_keys", "plain_keys")
_IN_SECRETS_NODE = re.compile(r"(^|\.)(secrets|credentials|api_keys)\.")
_fallbacks: set[str] = set()


@dataclass(frozen=True)
class Rules:
    """What is secret in one config, whose `secret_keys` and `plain_keys` overrule the names."""

    secret: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Mapping[Any, Any]) -> "Rules":
        given = (config.get(name) or () for name in _LISTS)
        # The schema refuses anything but a list, with a message that must not show a secret.
        lists = ([names] if isinstance(names, str | int | float) else names for names in given)
        return cls(*(tuple(map(str, names)) for names in lists))

    def is_plain(self, key: str) -> bool:
        return key in _LISTS or _matches(key, (*_PLAIN, *self.plain))

    def spans(self, key: str, value: Any) -> list[tuple[int, int]]:
        """Which parts of the value, as text, are secret and not yet hidden."""
        if type(value) not in (str, int) or not (text := str(value)):
            return []
        spans, name = redaction.secret_spans(text), key.rpartition(".")[2]
        # The rest of a URL with a password is no secret, and may tell two experiments apart.
        has_password = "://" in text and spans
        if marks := [mark.span() for mark in _MARK_OR_HIDDEN.finditer(text)]:
            spans = [s for s in spans if all(s[1] <= start or end <= s[0] for start, end in marks)]
        elif (
            (redaction.is_secret(name, value) and not has_password)
            or (self.secret and _matches(key, self.secret))
            or (_IN_SECRETS_NODE.search(key) and redaction.looks_random(text))
        ):
            spans = [(0, len(text))]
        return [] if spans and self.is_plain(key) else spans

    def found_in(self, value: Any, key: str = "") -> Iterator[tuple[str, str]]:
        """Each secret that is not yet hidden, after its key."""
        for place, leaf in leaves(value, key):
            yield from ((place, str(leaf)[start:end]) for start, end in self.spans(place, leaf))

    def with_marks(self, key: str, value: Any, variables: Mapping[str, str]) -> Any:
        """A value that was resolved from these environment variables, without their secrets."""
        if not (variables and isinstance(value, str)) or self.is_plain(key):
            return value
        by_place = {secret for _, secret in self.found_in(value, key)}
        for name, content in variables.items():
            parts = redaction.secret_spans(content)
            if content in by_place or (not parts and redaction.is_secret(name, content)):
                redaction.remember(content)
                value = self._replaced(key, value, content, f"<secret ${name}>")
            elif parts and content in value:
                marks = (f"<secret {number} of ${name}>" for number in range(1, len(parts) + 1))
                value = value.replace(content, _spliced(content, parts, list(marks)))
        return value

    def _replaced(self, key: str, text: str, secret: str, mark: str) -> str:
        """A password may also be the user's name, so it is replaced only where it is secret."""
        spans = [(start, end) for start, end in self.spans(key, text) if text[start:end] == secret]
        if spans and not redaction.is_distinctive(secret):
            return _spliced(text, spans, [mark] * len(spans))
        return text.replace(secret, mark)


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) or key.startswith(f"{pattern}.") for pattern in patterns)


def _spliced(text: str, spans: list[tuple[int, int]], marks: list[str]) -> str:
    for (start, end), mark in reversed(list(zip(spans, marks, strict=True))):
        redaction.remember(text[start:end])
        text = text[:start] + mark + text[end:]
    return text


def note_fallback(variable: object, fallback: object = None, *_: object) -> None:
    """That of ${oc.env:MY_TOKEN,FALLBACK} is a secret under any key, as the variable's value is."""
    if redaction.is_secret(str(variable), fallback) and redaction.is_distinctive(str(fallback)):
        _fallbacks.add(str(fallback))


def split_secrets(config: Node) -> tuple[Node, dict[str, str]]:
    """The config with a mark for each secret written in it, and their values by variable."""
    rules = Rules.of(config)
    for key, leaf in leaves(config) if rules.plain else ():
        if _matches(key, rules.plain):
            redaction.forget(str(leaf))
    fallbacks = (
        (key, secret)
        for secret in sorted(_fallbacks)
        for key, leaf in leaves(config)
        if isinstance(leaf, str) and secret in leaf and not rules.is_plain(key)
    )
    names: dict[str, str] = {}
    for key, secret in chain(rules.found_in(config), fallbacks):
        if secret not in names:
            first = "ANYRANK_SECRET_" + re.sub(r"[^A-Z0-9]+", "_", key.upper())
            taken = {*names.values(), *(name for at, name in marks_in(config) if at == key)}
            candidates = chain([first], (f"{first}_{number}" for number in count(2)))
            names[secret] = next(name for name in candidates if name not in taken)
    if not names:
        return config, {}
    copied = sorted(filter(redaction.is_distinctive, names), key=len, reverse=True)
    copies = re.compile("|".join([MARK.pattern, *map(re.escape, copied)]))

    def mark_of(text: str) -> str:
        return f"<secret ${names[text]}>" if text in names else text

    def hide(key: str, value: Any) -> Any:
        if spans := rules.spans(key, value):
            text = str(value)
            value = _spliced(text, spans, [mark_of(text[start:end]) for start, end in spans])
        if isinstance(value, str) and not rules.is_plain(key):  # An interpolation may copy one.
            value = copies.sub(lambda found: mark_of(found[0]), value)
        return value

    return map_leaves(config, hide), {name: secret for secret, name in names.items()}


def hidden(config: Node) -> Node:
    return split_secrets(config)[0]


def anonymous(config: Node) -> Node:
    """As runs are compared: neither a secret's value counts, nor where it came from."""
    # A sweep compares each job with every other, and most configs have no secret.
    given = {key: item for key, item in config.items() if item is not None}
    if not redaction.may_hold_secret(repr(given)):
        return config
    return map_texts(hidden(config), partial(MARK.sub, redaction.HIDDEN))


def marks_in(value: Any) -> list[tuple[str, str]]:
    """Each key that holds a mark, and the variable that it would be read from."""
    texts = ((key, leaf) for key, leaf in leaves(value) if isinstance(leaf, str))
    return [(key, mark["variable"]) for key, text in texts for mark in MARK.finditer(text)]


def revealed(value: Any, key: str, variables: Mapping[str, str] = os.environ) -> Any:
    """With the secrets in place of their marks. An empty variable gives null."""

    def value_of(place: str, mark: re.Match[str]) -> str:
        name, content = mark["variable"], variables.get(mark["variable"])
        if content is not None and mark["part"]:
            parts = [content[start:end] for start, end in redaction.secret_spans(content)]
            content = next(iter(parts[int(mark["part"]) - 1 :]), None)
        if content is None:
            raise UserError(
                f"{place} needs a secret, which runs do not store, and ${name} does not hold it.\n"
                f"Give it again with: export {name}=… (or leave that empty, to go without)."
            )
        redaction.remember(content)
        return content

    def reveal(place: str, leaf: Any) -> Any:
        if not isinstance(leaf, str) or not MARK.search(leaf):
            return leaf
        return MARK.sub(lambda mark: value_of(place, mark), leaf) or None

    return map_leaves(value, reveal, key)


def for_shell(line: str) -> str:
    """A line of a batch script, which reads each secret from its variable when it runs."""

    def reference(mark: re.Match[str]) -> str:
        unclosed = re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*"|[^'"]""", "", line[: mark.start()])[:1]
        return f'{unclosed}"${{{mark["variable"]}}}"{unclosed}'

    return MARK.sub(reference, line)


def describe_secrets(config: Node) -> str | None:
    """For the log, since a name only suggests that a value is secret."""
    if not (keys := list(dict.fromkeys(key for key, _ in marks_in(config)))):
        return None
    return (
        f"Secret, and so neither stored nor compared between runs: {', '.join(keys)}. "
        f"If one is no secret, name it as in plain_keys=[{keys[0]}]"
    )

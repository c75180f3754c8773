"""Telling secrets from other values, and keeping them out of messages."""

import re
import sys
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import TracebackType

HIDDEN = "<secret>"

# Names are matched as lower-case words joined by "_", and by their last words.
_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode)s?$|_pwd$")
_CERTAIN = re.compile(
    r"(api|access|secret|private|auth|account|license|subscription|encryption)_?keys?$"
    r"|(^|_)(api|access|auth|bearer|refresh|session|secret|hf|hub|github|gh|sas)_?token$"
    r"|_secret$|(^|_)(credentials?|authorization|access_key_id)$"
)
_LIKELY = re.compile(
    r"(^|_)(token|secret|auth|pwd|cookie)$"
    r"|(^|_)(db|pg|\w*sql|redis|smtp|s?ftp|proxy|user|admin|login)_(pass|pw)$"
)
_POSSIBLE = re.compile(r"(^|_)(key|pass|pw|pat|sig|signature)$")
_ANYWHERE = re.compile(r"(^|_)(token|secret|password|api_key)_")
_ORDINARY = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|eod|unk|unknown|oov|sep|separator|cls|class|mask|blank|start"
    r"|end|stop|special|sentinel|placeholder|initializer|prefix|suffix|middle|image|video|audio"
    r"|query|prompt|answer|target|label|lang|language|task|think|trigger|newline|instance|concept"
    r"|yes|no|empty|filler|turn)_token$"
    r"|(^|_)(cache|hash|object|s3|data|dataset|model|run|version|public|sort|split)_key$"
    r"|_(file|path|dir|name|hash|revision)$"
)
_QUALIFIER = re.compile(r"(_?\d++|_(prod|dev|test|staging|read|write|readonly|old|new|value))+$")
_NO_VALUE = re.compile(r"(true|false|null|none|\?\?\?)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d{0,12}(\.\d*)?(e[-+]?\d{1,3})?")
# What a vocabulary holds: <|im_end|>, [CLS], ▁the.
_SYMBOL = re.compile(r"<.*>|\[.*\]|.*[^!-~].*", re.DOTALL)
_WORD = re.compile(r"[A-Za-z_]{1,15}|.{1,5}")
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}")

_URL_PASSWORD = re.compile(
    r"://[^\s/:?#]{0,256}:(?!\d+[/?#,;])([^\s/]{1,512}|(?:(?!://)[^\s@]){1,256})@(?!sha256:)"
)
_URL_USER = re.compile(r"://([^\s/:@]{16,512})@")
_URL_SIGNATURE = re.compile(r"[?&](?:x-\w+-)?sig(?:nature)?=([\w%+/=~.-]{8,})", re.IGNORECASE)
# As in a query, a connection string or a line of shell. A value with $ or ` is shell code.
_ASSIGNMENT = re.compile(
    r"""(?:^|(?<=[\s?&;,]))([\w-]{1,64})=(?:'([^']+)'|"([^"$`\\]+)"|([^\s&;,'"$`\\]+)(?=[\s&;,]|$))"""
)
_known: set[str] = set()


def is_secret(name: str, value: object) -> bool:
    """By the name of its key or variable. Where that leaves doubt, the value's look decides."""
    if not may_hold_secret(name[-256:]):
        return False
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-256:])
    words = _QUALIFIER.sub("", re.sub(r"[^a-z\d]+", "_", spaced.lower()).strip("_"))
    if type(value) not in (str, int) or _NO_VALUE.fullmatch(text := str(value).strip()):
        return False
    if _PASSWORD.search(words):
        return True
    if _NUMBER.fullmatch(text) or _ORDINARY.search(words) or name == "PWD":
        return False
    if _CERTAIN.search(words):
        return True
    if _LIKELY.search(words):
        if _RANDOM.search(text[:4096]) or text.lower().startswith(("bearer ", "basic ")):
            return True
        # `token: cls` chooses a pooling, but the variable MY_TOKEN is not for that.
        return not _SYMBOL.fullmatch(text) and (name.isupper() or not _WORD.fullmatch(text))
    is_possible = _POSSIBLE.search(words) or (name.isupper() and _ANYWHERE.search(words))
    return bool(is_possible) and looks_random(text)


@lru_cache(maxsize=1024)
def may_hold_secret(text: str) -> bool:
    """A quick look, which errs towards yes."""
    hints = r"token|secret|key|pass|pw|pat(?![a-z])|auth|cred|cookie|sig|@"
    return bool(re.search(hints, text.lower()))


def looks_random(text: str) -> bool:
    """As a generated key does, and no path or name of a file."""
    return bool(re.fullmatch(r"[\w%+=-]{16,4096}", text) and _RANDOM.search(text))


def is_distinctive(text: str) -> bool:
    """Whether the same text elsewhere is a copy, and no coincidence."""
    text = text.strip()
    is_simple = _WORD.fullmatch(text) or _NUMBER.fullmatch(text) or _SYMBOL.fullmatch(text)
    return len(text) >= 8 and not is_simple


def secret_spans(text: str) -> list[tuple[int, int]]:
    """Where a text holds a URL's password or signature, or a secret's NAME=VALUE. In order."""
    found, spans = list(_in_urls(text)), list[tuple[int, int]]()
    for match in _ASSIGNMENT.finditer(text) if "=" in text else ():
        value = match[group := match.lastindex or 0]
        if is_secret(match[1], value) and not value.startswith("<secret"):
            found.append(match.span(group))
    for start, end in sorted(found):
        if not spans or start >= spans[-1][1]:
            spans.append((start, end))
    return spans


def _in_urls(text: str) -> Iterator[tuple[int, int]]:
    if "@" in text:
        yield from (m.span(1) for m in _URL_PASSWORD.finditer(text) if not m[1].startswith("$"))
        yield from (m.span(1) for m in _URL_USER.finditer(text) if looks_random(m[1]))
    yield from (match.span(1) for match in _URL_SIGNATURE.finditer(text))


def remember(secret: str) -> None:
    """Leave it out of this process's messages from now on, unless any text could hold it."""
    if len(secret.strip()) >= (6 if secret.isalpha() or secret.isdigit() else 4):
        _known.update((secret, repr(secret)[1:-1]))
    if secret != secret.strip():  # As from a file, with its line end.
        remember(secret.strip())


def forget(text: str) -> None:
    """For a value that was taken for a secret before its config said otherwise."""
    _known.difference_update((text, repr(text)[1:-1]))


def redacted(text: str) -> str:
    """Without the secrets that this process has met, and without those in any URL."""
    for secret in sorted(_known, key=len, reverse=True):
        if secret not in HIDDEN:
            text = text.replace(secret, HIDDEN)
    for start, end in sorted(_in_urls(text), reverse=True):
        text = text[:start] + HIDDEN + text[end:]
    return text


def print_traceback(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """In place of sys.excepthook."""
    print(redacted("".join(traceback.format_exception(kind, error, trace))), file=sys.stderr)

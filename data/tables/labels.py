"""A column of labels as classes or amounts, for tables and for text alike."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...general_util import UserError
from ..rows import plain_name
from .columns import CATEGORIES, PLAIN_NUMBER, USUALLY_MISSING, Column, Frame, Spelling

_POSITIVE = ("1", "true", "yes")


def read_classes(labels: Sequence[str], known: Sequence[str] = ()) -> Column:
    """A class that is one of the `known` in another spelling gets that name."""
    names = list(map(Spelling().category, labels))
    return _unified(Column.of_categories(names, np.arange(len(names))), known)


def read_amounts(target: str, labels: Sequence[str]) -> list[float]:
    """With NaN for a missing one."""
    amounts, spelling = [], Spelling()
    for text in map(spelling.category, labels):
        amounts.append(float(text) if PLAIN_NUMBER.fullmatch(text) else np.nan)
        if not (np.isfinite(amounts[-1]) or spelling.means_no_number(text)):
            raise UserError(
                f"the target {target!r} has {text[:80]!r}, which is no number.\n"
                "Correct it, or use task=classification for classes."
            )
    return amounts


def keep_labelled_rows(frame: Frame, known: Mapping[str, Any], exact: Sequence[str] = ()) -> None:
    """Leaves out the rows that lack a target, and unifies spellings but in the `exact` targets."""
    count = len(frame.rows)
    for name, column in frame.targets.items():
        if column.kind == CATEGORIES:
            spellings = [word for word in column.names if not Spelling().means_no_number(word)]
            classes = spellings if name in exact else known.get(name, ())
            column = frame.targets[name] = _unified(column, classes)
        frame.rows = frame.rows[~column.is_missing[frame.rows]]
    if not len(frame.rows):
        raise UserError(f"no row of {frame.path} has a target.\nCheck data.target.")
    if lacking := count - len(frame.rows):
        frame.notes.append(f"Rows without a target are left out: {lacking:,} of {count:,}.")


def _unified(column: Column, known: Sequence[str]) -> Column:
    """Words such as NA become missing, and a class in several spellings gets the commonest."""
    spelling, known_names = Spelling(), set(known)
    words = [name for name in (*column.names, *known) if not spelling.means_no_number(name)]
    are_values = words and all(PLAIN_NUMBER.fullmatch(w) or w in ("true", "false") for w in words)
    # Among codes such as ZA or EMEA, NA is Namibia or North America.
    are_codes = any(re.fullmatch("(?!(NO|YES|POS|NEG)$)[A-Z]{2,5}", word) for word in words)

    def is_missing(name: str) -> bool:
        if name in known_names or (name == "NA" and are_codes):
            return False
        return spelling.means_no_number(name) if are_values else name.lower() in USUALLY_MISSING

    are_initials = "".join(sorted({word.lower() for word in words})) in ("ny", "fm", "ft")
    plain = str.lower if are_initials else _plain
    counts = np.bincount(column.values, minlength=len(column.names))
    by_count = [column.names[place] for place in np.argsort(-counts, kind="stable")]
    usual = {plain(name): name for name in reversed([*known, *by_count])}  # The first one stays.
    names = [
        "" if is_missing(name) else name if name in known_names else usual[plain(name)]
        for name in column.names
    ]
    return Column.of_categories(names, column.values)


def _plain(name: str) -> str:
    """What a class's spellings share. Case tells letters and symbols apart: a and A, Co and CO."""
    name = unicodedata.normalize("NFKC", name)
    word = name.removesuffix(".") if name[-2:-1].isalpha() else name
    is_word = sum(map(str.isalpha, word)) > 2 or word.casefold() in ("no", "ok", "ja", "si")
    return word.casefold() if is_word else name


def classes_of(column: Column, rows: Any = ...) -> list[str]:
    """Those that occur, sorted, as numbers if they all are."""
    classes = list(filter(None, column.names_in(rows)))
    return sorted(classes, key=float) if all(map(PLAIN_NUMBER.fullmatch, classes)) else classes


def positive_of(classes: Sequence[str], given: Any, share: float = 0, kept: Any = None) -> int:
    """Its place among two classes. `share` is that of the second, and `kept` is a stored run's."""
    if given is None:
        usual = (place for place, name in enumerate(classes) if name.lower() in _POSITIVE)
        return next(usual, int(share <= 0.5)) if kept is None else kept
    for plain in (str, _plain):
        if (name := plain(Spelling().category(str(given)))) in (names := [*map(plain, classes)]):
            return names.index(name)
    raise UserError(
        f"data.positive={given} is no class of the target.\nName {classes[0]!r} or {classes[1]!r}."
    )


def describe_classes(classes: list[str], counts: list[int], positive: int | None) -> str:
    """For the log, from the commonest to the rarest."""
    total, by_count = sum(counts), sorted(range(len(counts)), key=lambda n: -counts[n])
    parts = [f"{classes[n][:30]!r} {counts[n]:,} ({counts[n] / total:.1%})" for n in by_count]
    listed = ", ".join(parts if len(parts) <= 12 else [*parts[:6], "…", *parts[-6:]])
    named = "" if positive is None else f" The positive class is {classes[positive][:30]!r}."
    return f"Training samples by class: {listed}.{named}"


def in_order_of_head(head: list[str], classes: list[str]) -> list[str]:
    """The classes, numbered so that the outputs of a trained head keep their meaning."""
    tests: list[Any] = [str.__eq__, lambda name, label: plain_name(name) == plain_name(label)]
    if len(head) == len(classes):
        tests.append(lambda name, label: name.isalpha() and _begin_alike(name, label))
    placed: dict[int, str] = {}
    unmatched = list(classes)
    for matches in tests:
        for name in list(unmatched):
            free = [n for n, label in enumerate(head) if n not in placed and matches(name, label)]
            if len(free) == 1:
                placed[free[0]] = name
                unmatched.remove(name)
    if unmatched and len(head) != len(classes):
        return classes  # The head is a new one.
    others = iter(unmatched)
    return [placed.get(n) or next(others, label) for n, label in enumerate(head)]


def fits_head(head: list[str], classes: Sequence[str]) -> bool:
    """Whether most classes are the head's outputs in their places, by name or by number."""
    pairs = enumerate(zip(map(str, classes), head, strict=False))
    matches = sum(name == str(n) or _begin_alike(name, label) for n, (name, label) in pairs)
    return 2 * matches > len(head)


def _begin_alike(name: str, label: str) -> bool:
    """As pos and POSITIVE do."""
    short, long = sorted((plain_name(name), plain_name(label)), key=len)
    return long.startswith(short)

"""A file's columns as arrays: numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...general_util.errors import UserError
from .files import TableFile
from .spelling import (
    DATE_FORMATS,
    FORMATTED_NUMBER,
    ISO,
    NUMBER_WITH_UNIT,
    PLAIN_NUMBER,
    Spelling,
    override,
)

NUMBERS, DATES, CATEGORIES = "numbers", "dates", "categories"
MAX_VALUES = 5_000_000
_LARGEST = 1e150  # Its square is still a float.
_JUDGED_WORDS, _LONGEST_WORD, _MOST_GRADES, _CELLS_AT_ONCE = 1000, 80, 20, 2**24


class Wanted(NamedTuple):
    """What is known of a column before it is read."""

    kind: str | None = None
    date_format: str | None = None


@dataclass(frozen=True)
class Column:
    kind: str
    values: np.ndarray
    """Numbers or seconds since 1970, with NaN for a missing one; or places in `names`."""
    names: list[str] = field(default_factory=list)
    """The categories, sorted. The empty name stands for a missing one."""
    date_format: str | None = None

    @classmethod
    def of_categories(cls, spelt: Sequence[str], places: np.ndarray) -> "Column":
        """From a place in `spelt` for each row. A name may be there more than once."""
        place = {name: number for number, name in enumerate(sorted(set(spelt)))}
        return cls(
            CATEGORIES, np.array([place[name] for name in spelt], np.int32)[places], [*place]
        )

    @property
    def is_missing(self) -> np.ndarray:
        if self.kind != CATEGORIES:
            return np.isnan(self.values)
        return self.values == (0 if self.names[:1] == [""] else -1)

    def places_in(self, names: Sequence[str]) -> np.ndarray:
        """For each of its categories, the place among these names, or -1."""
        place = {name: number for number, name in enumerate(names)}
        return np.array([place.get(name, -1) for name in self.names], np.int32)


def read_columns(
    file: TableFile, wanted: Mapping[str, Wanted], spelling: Spelling
) -> dict[str, Column]:
    """By the names in `wanted`, which may differ from the file's in case and spaces."""
    places = {name: file.place_of(name) for name in wanted}
    if nested := [name for name in wanted if file.is_nested(places[name])]:
        raise UserError(
            f"in {file.path}, the column {nested[0]!r} holds lists, records or bytes.\n"
            "Give each value a column of its own, or name it in data.drop."
        )
    # As text, numbers would take several times the memory. The first rows say where to try.
    direct = [
        name for name in wanted if _may_be_numbers(file, places[name], wanted[name], spelling)
    ]
    cells = {name: file.text_in(place) for name, place in places.items()}
    parsed = {n: file.number_in(places[n]) or spelling.number_in(cells[n]) for n in direct}
    stored = dict(zip(wanted, file.store([parsed.get(n, cells[n]) for n in wanted]), strict=True))
    found: dict[str, Column] = {}
    step = _CELLS_AT_ONCE // file.rows + 1
    for some in (direct[start : start + step] for start in range(0, len(direct), step)):
        for name, values in zip(some, file.fetch([stored[name] for name in some]), strict=True):
            if not _is_stray(values).any():
                found[name] = _numbers(values, spelling)
    for name in (name for name in wanted if name not in parsed):
        found[name] = _Text(file, name, stored[name], spelling).read(wanted[name])
    if rest := [name for name in direct if name not in found]:
        for name, cell in zip(rest, file.store([cells[name] for name in rest]), strict=True):
            found[name] = _Text(file, name, cell, spelling).read(wanted[name])
    return {name: found[name] for name in wanted}


def _may_be_numbers(file: TableFile, place: int, wanted: Wanted, spelling: Spelling) -> bool:
    if wanted.kind or file.number_in(place):
        return wanted.kind in (NUMBERS, None)
    words = [(row[place] or "").strip() for row in file.first_rows]
    words = [word for word in words if not spelling.means_no_number(word)]
    pattern = FORMATTED_NUMBER if spelling.decimal else PLAIN_NUMBER
    if not words or _are_codes(words) or spelling.is_date(words[0]):
        return False
    return all(map(pattern.fullmatch, words))


def _are_codes(words: list[str]) -> bool:
    """Such as postal codes: digits of one length, of which many may begin with 0."""
    is_one_length = len(set(map(len, words))) == 1 and len(words[0]) > 2
    return is_one_length and all(map(str.isdecimal, words)) and min(words).startswith("0")


def _is_stray(values: np.ndarray) -> np.ndarray:
    return np.abs(values) > _LARGEST


def _numbers(values: np.ndarray, spelling: Spelling) -> Column:
    if marks := [float(word) for word in spelling.missing if PLAIN_NUMBER.fullmatch(word)]:
        values = np.where(np.isin(values, marks), np.nan, values)
    return Column(NUMBERS, values)


class _Text:
    """A column that the file has stored as text, under the SQL name `cell`."""

    def __init__(self, file: TableFile, name: str, cell: str, spelling: Spelling) -> None:
        self._file, self._name, self._cell, self._spelling = file, name, cell, spelling

    def read(self, wanted: Wanted) -> Column:
        kind, self._is_guessed = wanted.kind or self._kind(), not wanted.kind
        if kind == NUMBERS:
            return self._numbers()
        return self._dates(wanted.date_format) if kind == DATES else self._categories()

    def _kind(self) -> str:
        """By the majority, so that a stray word is refused and turns nothing into categories."""
        counts: Counter[str] = Counter()
        query = f"SELECT {self._cell}, count(*) FROM cells GROUP BY 1 ORDER BY 2 DESC, 1"
        for word, count in self._file.query(f"{query} LIMIT {_JUDGED_WORDS}"):
            if not self._spelling.means_no_number(word := (word or "").strip()):
                counts[word] += count

        def are_most(fits: Callable[[str], object]) -> bool:
            fitting = [count for word, count in counts.items() if fits(word[:_LONGEST_WORD])]
            return 2 * len(fitting) > len(counts) or 2 * sum(fitting) > counts.total()

        if are_most(self._spelling.is_date):
            return DATES
        if _are_codes(list(counts)):
            return CATEGORIES
        # A few values such as 2nd or 4WD are grades.
        pattern = NUMBER_WITH_UNIT if len(counts) > _MOST_GRADES else FORMATTED_NUMBER
        return NUMBERS if are_most(pattern.fullmatch) else CATEGORIES

    def _numbers(self) -> Column:
        (values,) = self._file.fetch([self._spelling.number_in(self._cell)])
        if not (strays := np.flatnonzero(_is_stray(values))).size:
            return _numbers(values, self._spelling)
        text = self._text_at(strays[0])
        advice = f"Correct it, or if it marks a missing value, add {self._as_missing(text)}."
        if re.fullmatch(r"[-+]?[\d.,'\s]+([eE][-+]?\d+)?", text) and not PLAIN_NUMBER.fullmatch(
            text
        ):
            advice = "Add data.decimal=comma for 1.234,5, or data.decimal=point for 1,234.5."
        elif self._spelling.decimal and PLAIN_NUMBER.fullmatch(text):
            advice = f"Write it with data.decimal={self._spelling.decimal}, as the others."
        elif NUMBER_WITH_UNIT.fullmatch(text):
            advice = "Save the numbers without units or formatting, as -1234.5."
        elif not np.isfinite(values).any():
            advice = "It has no number at all. For a target that holds classes, use task=auto."
        raise self._refusal(NUMBERS, strays, advice)

    def _dates(self, before: str | None) -> Column:
        """`before` is the format of the run's own file, which settles what else would be open."""
        given = self._spelling.date_format
        certain = [form for form in (given, before, ISO) if form]
        readings: dict[str, np.ndarray] = {}
        fewest: Any = None
        for form in dict.fromkeys([*certain, *DATE_FORMATS]):
            seconds = self._spelling.seconds_in(self._cell, form)
            filled = f"FROM cells WHERE {self._cell} <> '' LIMIT {_JUDGED_WORDS}"
            tried = f"SELECT isfinite({seconds}) FROM ({filled})"
            if fewest is not None and not any(fits for (fits,) in self._file.query(tried)):
                continue
            (values,) = self._file.fetch([seconds])
            strays = np.flatnonzero(np.isinf(values))
            fewest = strays if fewest is None or len(strays) < len(fewest) else fewest
            if not strays.size:
                readings[form] = values
                if form in certain:
                    break
        if not readings:
            advice = (
                "Write all dates in one way, and name an unusual one as in "
                f"{override('date_format', '%d/%m/%y')}. "
                f"If it marks a missing value, add {self._as_missing(self._text_at(fewest[0]))}."
            )
            raise self._refusal(DATES, fewest, advice)
        (form, values), *others = readings.items()
        for other, own in others:
            if (differing := np.flatnonzero(np.abs(own - values) > 0)).size:
                raise UserError(
                    f"{self._place(differing[0])}, which may have the day or the month first.\n"
                    f"Add {override('date_format', form)} or {override('date_format', other)}"
                )
        return Column(DATES, values, date_format=form)

    def _categories(self) -> Column:
        # By their hashes, so that Python sees each word once and not once per row.
        words = f"SELECT DISTINCT hash({self._cell}), {self._cell} FROM cells ORDER BY 1"
        hashes, texts = zip(*self._file.query(f"{words} LIMIT {MAX_VALUES + 1}"), strict=True)
        if len(texts) > MAX_VALUES:
            raise UserError(
                f"in {self._file.path}, the column {self._name!r} has over {MAX_VALUES:,} "
                "different texts, the most that anyrank takes.\nName it in data.drop."
            )
        spelt = list(map(self._spelling.category, texts))
        (of_rows,) = self._file.fetch([f"hash({self._cell})"])
        return Column.of_categories(spelt, np.array(hashes, np.uint64).searchsorted(of_rows))

    def _text_at(self, row: int) -> str:
        query = f"SELECT {self._cell} FROM cells LIMIT 1 OFFSET {row}"
        return str(self._file.query(query)[0][0]).strip()[:_LONGEST_WORD]

    def _place(self, row: int) -> str:
        text = self._text_at(row)
        return f"in {self._file.path}, row {row + 1:,} of the column {self._name!r} is {text!r}"

    def _as_missing(self, text: str) -> str:
        return override("missing", [*self._spelling.missing, text])

    def _refusal(self, kind: str, strays: np.ndarray, advice: str) -> UserError:
        more = f" ({len(strays):,} such cells)" if len(strays) > 1 else ""
        advice += " If the column holds categories, name it in data.categorical." * self._is_guessed
        return UserError(
            f"{self._place(strays[0])}, which cannot be read as one of its {kind}{more}.\n{advice}"
        )

"""A file's columns as arrays: numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...general_util.errors import UserError
from ..rows import Rows, arrow, too_large
from .spelling import (
    DATE_FORMATS,
    FORMATTED_NUMBER,
    ISO,
    NUMBER_WITH_UNIT,
    PLAIN_NUMBER,
    Spelling,
    as_text,
    distinct,
    is_numeric,
    override,
)

NUMBERS, DATES, CATEGORIES = "numbers", "dates", "categories"
MAX_ROWS, MAX_CELLS, MAX_VALUES, MAX_FILE_BYTES = 10**8, 2 * 10**9, 5_000_000, 32 * 2**30
_LARGEST = 1e150  # Its square is still a float.
_JUDGED_WORDS, _LONGEST_WORD, _MOST_GRADES, _FIRST_ROWS, _FIRST_DATES = 1000, 80, 20, 100, 20
_THOUSANDS = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})")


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
    file: Rows, wanted: Mapping[str, Wanted], spelling: Spelling
) -> tuple[dict[str, Column], np.ndarray]:
    """By the names in `wanted`, and each row's number in the file."""
    parts, numbers = _read_parts(file, wanted, spelling, tries_numbers=True)
    if again := {name: wanted[name] for name in wanted if name not in parts}:
        parts |= _read_parts(file, again, spelling, tries_numbers=False)[0]
    columns = {}
    for name in wanted:
        chunks = parts.pop(name)
        if isinstance(chunks[0], np.ndarray):
            columns[name] = Column(NUMBERS, np.concatenate(chunks))
        else:
            columns[name] = _Text(file.path, name, chunks, numbers, spelling).read(wanted[name])
    return columns, numbers


def _read_parts(
    file: Rows, wanted: Mapping[str, Wanted], spelling: Spelling, tries_numbers: bool
) -> tuple[dict[str, list[Any]], np.ndarray]:
    """Each column in batches, as numbers or as text. One that only began as numbers is left out."""
    header = {name: file.require(name) for name in wanted}
    if file.path.stat().st_size > MAX_FILE_BYTES:
        raise too_large(file.path, f"{MAX_FILE_BYTES // 2**30} GiB")
    most = min(MAX_ROWS, MAX_CELLS // len(file.names))
    parts: dict[str, list[Any]] = {name: [] for name in wanted}
    numbers: list[np.ndarray] = []
    as_numbers = set()
    for batch in (batch for batch in file.batches() if len(batch.numbers)):
        if max(batch.numbers[-1] + 1, file.stated_count) > most:
            raise too_large(file.path, f"{most:,} rows of {len(file.names):,} columns")
        for name in list(parts):
            cells = batch.columns[header[name]]
            if cells.type.num_fields or "binary" in str(cells.type):
                raise UserError(
                    f"in {file.path}, the column {name!r} holds lists, records or bytes.\n"
                    "Give each value a column of its own, or name it in data.drop."
                )
            # As text, numbers would take several times the memory.
            if tries_numbers and not numbers and _may_be_numbers(cells, wanted[name], spelling):
                as_numbers.add(name)
            if name not in as_numbers:
                parts[name].append(as_text(cells))
            elif _is_stray(values := spelling.numbers_in(cells)).any():
                del parts[name]
            else:
                parts[name].append(values)
        numbers.append(batch.numbers)
    if not numbers:
        raise UserError(f"{file.path} has no rows below its header.\nCheck what has written it.")
    return parts, np.concatenate(numbers)


def _may_be_numbers(cells: Any, wanted: Wanted, spelling: Spelling) -> bool:
    if wanted.kind not in (NUMBERS, None) or is_numeric(cells):
        return wanted.kind in (NUMBERS, None)
    words = [(word or "").strip() for word in as_text(cells[:_FIRST_ROWS]).to_pylist()]
    words = [word for word in words if not spelling.means_no_number(word)]
    if not spelling.decimal and _may_have_thousands(words):
        return False
    if wanted.kind or not words or _are_codes(words) or spelling.is_date(words[0]):
        return bool(wanted.kind)
    return all(map((FORMATTED_NUMBER if spelling.decimal else PLAIN_NUMBER).fullmatch, words))


def _are_codes(words: list[str]) -> bool:
    """Such as postal codes: digits of one length, of which many may begin with 0."""
    is_one_length = len(set(map(len, words))) == 1 and len(words[0]) > 2
    return is_one_length and all(map(str.isdecimal, words)) and min(words).startswith("0")


def _may_have_thousands(words: list[str]) -> bool:
    """Whether points stand just where they would in 950 and 3.758."""
    return any("." in word for word in words) and all(map(_THOUSANDS.fullmatch, words))


def _is_stray(values: np.ndarray) -> np.ndarray:
    return np.abs(values) > _LARGEST


class _Text:
    """A column of text. Each different word is read once."""

    def __init__(
        self, path: Path, name: str, chunks: list[Any], numbers: np.ndarray, spelling: Spelling
    ) -> None:
        self._path, self._name, self._row_numbers, self._spelling = path, name, numbers, spelling
        self._words, self._places = distinct(arrow().chunked_array(chunks))

    def read(self, wanted: Wanted) -> Column:
        counts, self._is_guessed = self._commonest(), not wanted.kind
        kind = wanted.kind or self._kind(counts)
        if kind == NUMBERS:
            return self._numbers(list(counts))
        return self._dates(wanted.date_format) if kind == DATES else self._categories()

    def _commonest(self) -> Counter[str]:
        totals, counts = np.bincount(self._places), Counter[str]()
        places = np.argsort(-totals, kind="stable")[:_JUDGED_WORDS]
        for word, total in zip(self._words.take(places).to_pylist(), totals[places], strict=True):
            if not self._spelling.means_no_number(word := word.strip()):
                counts[word] += total
        return counts

    def _kind(self, counts: Counter[str]) -> str:
        """By the majority, so that a stray word is refused and turns nothing into categories."""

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

    def _numbers(self, commonest: list[str]) -> Column:
        either = "Add data.decimal=comma for 1.234,5, or data.decimal=point for 1,234.5."
        hundreds = [word for word in commonest if len(word) == 3 and word.isdecimal()]
        if len(hundreds) > 1 and not self._spelling.decimal and _may_have_thousands(commonest):
            pointed = next(word for word in commonest if "." in word)
            raise UserError(
                f"in {self._path}, the column {self._name!r} has {pointed} beside {hundreds[0]}, "
                f"so its points may stand between thousands.\n{either}"
            )
        values = self._spelling.numbers_in(self._words)[self._places]
        if not (strays := np.flatnonzero(_is_stray(values))).size:
            return Column(NUMBERS, values)
        text = self._text_at(strays[0])
        advice = f"Correct it, or if it marks a missing value, add {self._as_missing(text)}."
        if PLAIN_NUMBER.fullmatch(text):
            if self._spelling.decimal:
                advice = f"Write it with data.decimal={self._spelling.decimal}, as the others."
        elif re.fullmatch(r"[-+]?[\d.,'\s]+([eE][-+]?\d+)?", text):
            advice = either
        elif NUMBER_WITH_UNIT.fullmatch(text):
            advice = "Save the numbers without units or formatting, as -1234.5."
        elif not np.isfinite(values).any():
            advice = "It has no number at all. For a target that holds classes, use task=auto."
        raise self._refusal(NUMBERS, strays, advice)

    def _dates(self, before: str | None) -> Column:
        """`before` is the format of the run's own file, which settles what else would be open."""
        certain = [form for form in (self._spelling.date_format, before, ISO) if form]
        readings: dict[str, np.ndarray] = {}
        fewest: Any = None
        for form in dict.fromkeys([*certain, *DATE_FORMATS]):
            first = self._spelling.seconds_in(self._words[:_FIRST_DATES], form)
            if fewest is not None and np.isinf(first).any() and not np.isfinite(first).any():
                continue
            values = self._spelling.seconds_in(self._words, form)[self._places]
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
        for other, seconds in others:
            if (differing := np.flatnonzero(np.abs(seconds - values) > 0)).size:
                raise UserError(
                    f"{self._place(differing[0])}, which may have the day or the month first.\n"
                    f"Add {override('date_format', form)} or {override('date_format', other)}"
                )
        return Column(DATES, values, date_format=form)

    def _categories(self) -> Column:
        if len(self._words) > MAX_VALUES:
            raise UserError(
                f"in {self._path}, the column {self._name!r} has over {MAX_VALUES:,} "
                "different texts, the most that anyrank takes.\nName it in data.drop."
            )
        spelt = list(map(self._spelling.category, self._words.to_pylist()))
        return Column.of_categories(spelt, self._places)

    def _text_at(self, row: int) -> str:
        return str(self._words[self._places[row]].as_py()).strip()[:_LONGEST_WORD]

    def _place(self, row: int) -> str:
        number, text = self._row_numbers[row] + 1, self._text_at(row)
        return f"in {self._path}, row {number:,} of the column {self._name!r} is {text!r}"

    def _as_missing(self, text: str) -> str:
        return override("missing", [*self._spelling.missing, text])

    def _refusal(self, kind: str, strays: np.ndarray, advice: str) -> UserError:
        more = f" ({len(strays):,} such cells)" if len(strays) > 1 else ""
        advice += " If the column holds categories, name it in data.categorical." * self._is_guessed
        return UserError(
            f"{self._place(strays[0])}, which cannot be read as one of its {kind}{more}.\n{advice}"
        )

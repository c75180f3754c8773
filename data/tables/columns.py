"""A file's columns as arrays: numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...general_util.errors import UserError
from ..rows import JSON_SUFFIXES, Rows, arrow, suffix_of, too_large
from .spelling import (
    DATE_FORMATS,
    FORMATTED_NUMBER,
    ISO,
    MILLISECONDS,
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
_TOTAL = re.compile(r"(?i)\b(total\w*|sum|summe|gesamt\w*)\b")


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


@dataclass
class Frame:
    """What was read of a file. Each column has a value for every row of the file."""

    path: Path
    inputs: dict[str, Column]
    targets: dict[str, Column]
    group: Column | None
    numbers: np.ndarray
    """Each row's number in the file, where empty ones count too."""
    rows: np.ndarray
    """The places of the rows that are samples."""
    notes: list[str]
    """For the log."""


def read_frame(
    file: Rows,
    spelling: Spelling,
    inputs: Mapping[str, Wanted],
    targets: Mapping[str, Wanted],
    group: str | None = None,
) -> Frame:
    """Its columns have the names that they were asked for by."""
    wanted = {**inputs, **targets, **({group: Wanted(CATEGORIES)} if group else {})}
    parts, numbers = _read_parts(file, wanted, spelling, tries_numbers=True)
    if again := {name: wanted[name] for name in wanted if name not in parts}:
        parts |= _read_parts(file, again, spelling, tries_numbers=False)[0]
    columns, left_out = {}, dict[int, str]()
    for name in wanted:
        if isinstance((chunks := parts.pop(name))[0], np.ndarray):
            columns[name] = Column(NUMBERS, np.concatenate(chunks))
        else:
            text = _TextColumn(file.path, name, chunks, numbers, spelling)
            columns[name] = text.read(wanted[name])
            left_out |= dict.fromkeys(text.rows_of_totals, "totals")
    last = len(numbers) - 1
    left_out |= {row: "totals" for row in (0, last) if _holds_totals(columns, row)}
    if last and _begins_with_units(file, columns):
        left_out[0] = "units"
    return Frame(
        file.path,
        {name: columns[name] for name in inputs},
        {name: columns[name] for name in targets},
        columns[group] if group else None,
        numbers,
        np.delete(np.arange(len(numbers)), list(left_out)),
        [f"Row {numbers[r] + 1:,} of {file.path} is left out as {left_out[r]}." for r in left_out],
    )


def _holds_totals(columns: Mapping[str, Column], row: int) -> bool:
    """Whether the first or the last row holds the sums of the others."""
    texts = [column.names[column.values[row]] for column in columns.values() if column.names]
    is_named, are_sums = bool(_TOTAL.search(" ".join(texts))), []
    for column in columns.values():
        if column.kind == NUMBERS and abs(value := column.values[row]) > 0:
            parts = column.values[:-1] if row else column.values[1:]
            is_largest = not (np.abs(parts[:100]) >= abs(value)).any()  # Quick, and rare.
            is_sum = is_largest and abs(np.nansum(parts) / value - 1) < 1e-4
            # A few small numbers may add up to another by chance.
            are_sums.append(bool(is_sum and (np.abs(parts) > 0).sum() > (4 if is_named else 9)))
    return any(are_sums) and (is_named or 2 * sum(are_sums) >= len(are_sums))


def _begins_with_units(file: Rows, columns: Mapping[str, Column]) -> bool:
    """A row of units has only dashes and gaps, since a word among numbers has been refused."""
    if not all(column.is_missing[0] for column in columns.values()):
        return False
    cells = next(iter(file)).cells.values()
    return {str(cell).strip() for cell in cells if cell is not None} - {""} == {"-"}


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
    counts = _commonest(*distinct(as_text(cells[:_FIRST_ROWS])), spelling)
    is_in_doubt = not spelling.decimal and _may_have_thousands(list(counts))
    return (wanted.kind or _kind_of(counts, spelling)) == NUMBERS and not is_in_doubt


def _commonest(words: Any, places: np.ndarray, spelling: Spelling) -> Counter[str]:
    """Without those that stand for a missing number."""
    totals, counts = np.bincount(places), Counter[str]()
    judged = np.argsort(-totals, kind="stable")[:_JUDGED_WORDS]
    for word, total in zip(words.take(judged).to_pylist(), totals[judged], strict=True):
        if not spelling.means_no_number(word := word.strip()):
            counts[word] += total
    return counts


def _kind_of(counts: Counter[str], spelling: Spelling) -> str:
    """By the majority, so that a stray word is refused and turns nothing into categories."""

    def are_most(fits: Callable[[str], object]) -> bool:
        fitting = [count for word, count in counts.items() if fits(word[:_LONGEST_WORD])]
        return 2 * len(fitting) > len(counts) or 2 * sum(fitting) > counts.total()

    if are_most(spelling.is_date):
        return DATES
    # Postal codes and the like are digits of one length, of which many may begin with 0.
    if all(map(str.isdecimal, counts)) and len(set(map(len, counts))) == 1:
        return CATEGORIES if re.match(r"0\d\d", min(counts)) else NUMBERS
    # A few values such as 2nd or 4WD are grades.
    pattern = NUMBER_WITH_UNIT if len(counts) > _MOST_GRADES else FORMATTED_NUMBER
    return NUMBERS if are_most(pattern.fullmatch) else CATEGORIES


def _may_have_thousands(words: list[str]) -> bool:
    """Whether points stand just where they would in 950 and 3.758."""
    return any("." in word for word in words) and all(map(_THOUSANDS.fullmatch, words))


def _is_stray(values: np.ndarray) -> np.ndarray:
    return np.abs(values) > _LARGEST


class _TextColumn:
    """A column of text. Each different word is read once."""

    def __init__(
        self, path: Path, name: str, chunks: list[Any], numbers: np.ndarray, spelling: Spelling
    ) -> None:
        self._path, self._name, self._row_numbers, self._spelling = path, name, numbers, spelling
        self._words, self._places = distinct(arrow().chunked_array(chunks))
        self.rows_of_totals: list[int] = []
        """The first or the last, if it has a word such as Total among numbers or dates."""

    def read(self, wanted: Wanted) -> Column:
        counts = _commonest(self._words, self._places, self._spelling)
        kind, self._is_guessed = wanted.kind or _kind_of(counts, self._spelling), not wanted.kind
        if kind == CATEGORIES:
            return self._categories()
        ends = (0, len(self._places) - 1) if len(self._places) > 2 else ()
        self.rows_of_totals = [row for row in ends if _TOTAL.search(self._text_at(row))]
        return self._dates(wanted.date_format) if kind == DATES else self._numbers(list(counts))

    def _by_row(self, by_word: np.ndarray) -> np.ndarray:
        values: np.ndarray = by_word[self._places]
        values[self.rows_of_totals] = np.nan
        return values

    def _numbers(self, commonest: list[str]) -> Column:
        either = "Add data.decimal=comma for 1.234,5, or data.decimal=point for 1,234.5."
        hundreds = [word for word in commonest if len(word) == 3 and word.isdecimal()]
        if len(hundreds) > 1 and not self._spelling.decimal and _may_have_thousands(commonest):
            pointed = next(word for word in commonest if "." in word)
            raise UserError(
                f"in {self._path}, the column {self._name!r} has {pointed} beside {hundreds[0]}, "
                f"so its points may stand between thousands.\n{either}"
            )
        values = self._by_row(self._spelling.numbers_in(self._words))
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
        """`before` is the format of the training file, which settles an ambiguous one."""
        certain = [form for form in (self._spelling.date_format, before, ISO) if form]
        from_pandas = [MILLISECONDS] if suffix_of(self._path) in JSON_SUFFIXES else []
        readings: dict[str, np.ndarray] = {}
        fewest: Any = None
        for form in dict.fromkeys([*certain, *from_pandas, *DATE_FORMATS]):
            first = self._spelling.seconds_in(self._words[:_FIRST_DATES], form)
            if fewest is not None and np.isinf(first).any() and not np.isfinite(first).any():
                continue
            values = self._by_row(self._spelling.seconds_in(self._words, form))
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

"""A file's columns as numbers, dates or categories, in whatever way people have written them."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ...general_util import UserError
from ...trainer.config.overrides import literal
from ..arrays import arrow, floats_of
from ..rows import JSON_SUFFIXES, Rows, listed, suffix_of, too_large
from .totals import TOTAL, rows_of_sums

Kinds = Mapping[str, str | None]
"""The columns to read, each with its kind, or with None where its cells decide."""
NUMBERS, DATES, CATEGORIES = "numbers", "dates", "categories"
MAX_ROWS, MAX_CELLS, MAX_TEXTS, _MAX_ZONES = 10**8, 2 * 10**9, 5_000_000, 1000
_LARGEST = 1e150  # Its square is still a float.
_JUDGED_WORDS, _LONGEST_WORD, _MOST_GRADES, _FIRST_ROWS, _FIRST_DATES = 1000, 80, 20, 100, 20
_THOUSANDS = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})")

USUALLY_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
"""Among categories these are categories too, since NA may be Namibia."""
_MISSING_AMONG_NUMBERS = (*USUALLY_MISSING, "none", "nat", "-", ".")
_MINUS = "\N{MINUS SIGN}"
_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FLOAT = re.compile(rf"{PLAIN_NUMBER.pattern}|[-+]?inf(inity)?", re.ASCII | re.IGNORECASE)
_FORMATTED = rf"[-+({_MINUS}]?[$€£¥₹]? ?-?[.,]?\d[\d.,{_GAPS}]*([eE][-+]?\d+)?[-)%$€£¥₹]?"
# Other words before a number make it a name, as in "shop 12" or "iOS 14.2".
_CURRENCY = r"(EUR|USD|GBP|CHF|JPY|CNY|INR|[CA][AU]D|[SND][EOK]K|Rs\.?|kr\.?|[A-Z]{1,2}\$) ?"
_WITH_UNIT = (
    rf"([<>~] ?|{_CURRENCY})?{_FORMATTED}([^\W\d]|[°/]){{0,5}}"
    r"|[A-Z]{3} -?[\d.,]+[.,]\d\d|-?[\d.,]+[.,]\d+ [^\W\d]+"
)
_DATE = re.compile(
    r"((\d{4}([-/.])\d\d?\3\d\d?)|\d\d?([-/. ])(\d\d?|[a-z]{3,9})\4(\d\d){1,2}"
    r"|[a-z]{3,9} \d\d?,? \d{4})([T ]\d.*)?",
    re.ASCII | re.IGNORECASE,
)

ISO, MILLISECONDS, DURATION = "ISO 8601", "milliseconds since 1970", "a duration in seconds"
DATE_FORMATS = (
    ISO,
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_DAY_TIME_ZONE = (
    r"(?s)^(?P<day>.*?)"
    r"(?:(?P<time>[T ]+\d\d?:.*?)(?: (?P<zone>[A-Z][A-Za-z]{2,}(?:/[A-Za-z_/-]+)?))?)?$"
)
_TIME = re.compile(
    r"[T ]+([01]?\d|2[0-4]):([0-5]?\d)(?::([0-5]?\d)(?:\.(\d+))?)? ?(?:([ap])m)? ?"
    r"(?:Z|UTC|GMT)?(?:([-+])(\d\d?):?(\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)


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
        names, numbers = np.unique(np.array(spelt, object), return_inverse=True)
        return cls(CATEGORIES, numbers.astype(np.int32)[places], names.tolist())

    @property
    def is_missing(self) -> np.ndarray:
        if self.kind != CATEGORIES:
            return np.isnan(self.values)
        return self.values == (0 if self.names[:1] == [""] else -1)

    def places_in(self, names: Sequence[str]) -> np.ndarray:
        """For each of its categories, the place among these names, or -1."""
        place = {name: number for number, name in enumerate(names)}
        return np.array([place.get(name, -1) for name in self.names], np.int32)

    def names_in(self, rows: Any) -> list[str]:
        """The categories that these rows have, sorted."""
        return [self.names[place] for place in np.flatnonzero(np.bincount(self.values[rows]))]

    def is_copy_of(self, target: "Column", rows: np.ndarray) -> bool:
        """In these rows, apart from a few missing cells."""
        given, wanted = self.values[rows], target.values[rows]
        if self.kind == CATEGORIES:
            if target.kind != CATEGORIES or len(self.names) > len(target.names) + 1:
                return False
            given = np.where(self.is_missing[rows], np.nan, self.places_in(target.names)[given])
        elif target.kind == CATEGORIES:
            numbers = [float(n) if PLAIN_NUMBER.fullmatch(n) else np.nan for n in target.names]
            wanted = np.array(numbers)[wanted]
        is_same = given == wanted
        return bool((is_same | np.isnan(given)).all() and is_same.mean() >= 0.9)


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


@dataclass(frozen=True)
class Spelling:
    """The keys of `data` that say how the cells are written."""

    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] = ()

    def means_no_number(self, text: str) -> bool:
        return not text or text.lower() in _MISSING_AMONG_NUMBERS or text in self.missing

    def is_date(self, text: str) -> bool:
        if self.date_format:
            with suppress(ValueError, re.error):
                moment = datetime.strptime(text, self.date_format)
                # %Y%m%d would also take the number 202011.
                return not text.isdecimal() or moment.strftime(self.date_format) == text
        return bool(_DATE.fullmatch(text))

    def numbers_in(self, cells: Any) -> np.ndarray:
        """Of an Arrow array: NaN for a missing number, and infinity for a cell that is none."""
        values = self._floats(cells)
        marks = [float(word) for word in self.missing if _FLOAT.fullmatch(word)]
        return np.where(np.isin(values, marks), np.nan, values) if marks else values

    def _floats(self, cells: Any) -> np.ndarray:
        if _is_numeric(cells) or (not self.decimal and cells.type in ("string", "large_string")):
            with suppress(arrow().ArrowInvalid):
                # Arrow's direct cast of a decimal is not always the nearest float.
                return floats_of(_as_text(cells) if "decimal" in str(cells.type) else cells)
        compute, valid = arrow().compute, PLAIN_NUMBER.pattern
        words = compute.utf8_trim_whitespace(_as_text(cells))
        plain = words = compute.replace_substring(words, _MINUS, "-")
        if self.decimal:
            point, other = (",", ".") if self.decimal == "comma" else (".", ",")
            gaps = f"[{other}{_GAPS}]"
            # Groups of three only, so that 1.5 among decimal commas is refused and not read as 15.
            whole = rf"(\d+|[1-9]\d{{0,2}}({gaps}\d{{3}})+)"
            valid = rf"[-+]?({whole}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"
            plain = compute.replace_substring_regex(words, gaps, "")
            plain = compute.replace_substring(plain, point, ".")
        is_valid = compute.match_substring_regex(words, f"^(?:{valid})$")
        values = floats_of(compute.if_else(is_valid, compute.utf8_ltrim(plain, "+"), "inf"))
        return np.where(self._are_missing(words), np.nan, values)

    def seconds_in(self, words: Any, form: str) -> np.ndarray:
        """As `numbers_in`, for dates: seconds since 1970. Without a zone, they are UTC."""
        if form == ISO and not self.missing:
            with suppress(arrow().ArrowInvalid):  # The usual case, at a fraction of the cost.
                return floats_of(words.cast("timestamp[us]").cast("int64")) / 1e6
        words = arrow().compute.utf8_trim_whitespace(words.fill_null(""))
        return np.where(self._are_missing(words), np.nan, _microseconds(words, form) / 1e6)

    def _are_missing(self, words: Any) -> np.ndarray:
        marks = ["", *_MISSING_AMONG_NUMBERS, *(word.lower() for word in self.missing)]
        lower = arrow().compute.utf8_lower(words.fill_null(""))
        return np.asarray(arrow().compute.is_in(lower, arrow().array(marks)))

    def category(self, text: str | None) -> str:
        """A category's name, the same whichever program has saved it. Empty if it is missing."""
        name = unicodedata.normalize("NFC", " ".join((text or "").split()))
        if name.lower() in ("true", "false"):
            name = name.lower()
        elif name.endswith("0") and re.fullmatch(r"-?\d+\.0+", name):
            name = name.partition(".")[0]  # pandas writes whole numbers so among missing ones.
        return "" if name in self.missing else name


def as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def _is_numeric(cells: Any) -> bool:
    return bool(re.match("u?int|halffloat|float|double|decimal", str(cells.type)))


def _as_text(cells: Any) -> Any:
    if arrow().types.is_time(cells.type) or "extension" in str(cells.type):
        cells = arrow().array([None if cell is None else str(cell) for cell in cells.to_pylist()])
    return cells.cast("large_string")


def _distinct(cells: Any) -> tuple[Any, np.ndarray]:
    """The different texts, with null among them, and each cell's place there."""
    coded = cells.dictionary_encode("encode")
    return coded.dictionary, np.from_dlpack(coded.indices)


def _microseconds(words: Any, form: str) -> np.ndarray:
    if form == MILLISECONDS:  # As pandas writes dates to JSON.
        values = Spelling().numbers_in(words)
        # A smaller number may count seconds or days, unless it is a midnight.
        is_time = (np.abs(values) >= 1e11) | (np.nan_to_num(values) % 86_400_000 == 0)
        return np.where(is_time & (np.abs(values) < 1e13), values * 1e3, np.inf)
    form = re.sub(r"[ T]%[HI]:%M(:%S(\.%f)?)?( %p)?(%z)?$", "", form.replace("%-", "%"))
    if re.search("%[HIXTc]", form):
        return np.array([_moment(word, form) for word in words.to_pylist()])
    # Days and times of day recur far more often than the two together.
    parts = arrow().compute.extract_regex(words, _DAY_TIME_ZONE)
    (days, of_day), (times, of_time), (zones, of_zone) = map(_distinct, parts.flatten())
    midnights = np.array([_moment(day, form) for day in days.to_pylist()], float)
    moments = midnights[of_day] + np.array([*map(_time, times.to_pylist())])[of_time]
    for place, zone in enumerate(zones.to_pylist()[:_MAX_ZONES]):
        if zone:
            is_local = (of_zone == place) & np.isfinite(moments)
            moments[is_local] = _in_utc(moments[is_local], zone)
    return np.where(of_zone < _MAX_ZONES, moments, np.inf)


def _in_utc(local: np.ndarray, zone: str) -> np.ndarray | float:
    """`zone` is a name such as CET or Europe/Rome."""
    times = arrow().array(local.astype(np.int64).view("datetime64[us]"))
    with suppress(arrow().ArrowInvalid):
        utc = arrow().compute.assume_timezone(times, zone, ambiguous="latest", nonexistent="latest")
        return floats_of(utc.cast("int64"))
    return np.inf


@lru_cache(2**16)  # strptime is slow, and the columns of a table share their days.
def _moment(text: str, form: str) -> float:
    if form == ISO:
        text, form = re.sub("[/ ]", "-", text), "%Y-%m-%d"
    with suppress(ValueError, re.error):
        moment = datetime.strptime(text, form)
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)
    return np.inf


def _time(text: str) -> float:
    """Microseconds since midnight in UTC."""
    if not (found := _TIME.fullmatch(text)):
        return np.inf if text else 0
    hours, minutes, seconds, fraction, half, sign, zone_hours, zone_minutes = found.groups("0")
    hour = int(hours) if half == "0" else int(hours) % 12 + 12 * (half in "pP")
    zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
    whole = 60 * (60 * hour + int(minutes) - zone) + int(seconds)
    return whole * 1e6 + int(fraction[:6].ljust(6, "0"))


def override(key: str, value: str | Iterable[str]) -> str:
    """For a message: the word that sets data.KEY, safe to paste into a shell."""

    def written(text: str) -> str:
        is_plain = re.fullmatch(r"(?ai)(?!(null|true|false|nan|inf)$)[a-z_][\w.-]*", text)
        # An unescaped ${ would begin an interpolation.
        return text if is_plain else literal(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), "double")

    shown = written(value) if isinstance(value, str) else f"[{','.join(map(written, value))}]"
    return shlex.quote(f"data.{key}={shown}")


def read_frame(
    file: Rows, inputs: Kinds, targets: Kinds, group: str | None, date_formats: Mapping[str, Any]
) -> Frame:
    """Columns have the names asked for. The training file's `date_formats` settle a doubt."""
    data, forms = file.options, dict(date_formats)
    spelling = Spelling(data.decimal, data.date_format, as_list(data.missing))
    kinds = {**inputs, **targets, **({group: CATEGORIES} if group else {})}
    if not (targets or group) and (plain := _plain_columns(file, inputs, spelling)):
        numbers = np.arange(len(next(iter(plain.values())).values))
        return Frame(file.path, plain, {}, None, numbers, numbers, [])
    parts, numbers = _read_parts(file, kinds, spelling, forms, tries_numbers=True)
    if again := {name: kinds[name] for name in kinds if name not in parts}:
        parts |= _read_parts(file, again, spelling, forms, tries_numbers=False)[0]
    columns, totals = {}, set[int]()
    ends = [0, len(numbers) - 1] if file.is_file and len(numbers) > 2 else []
    for name, kind in kinds.items():
        if isinstance((chunks := parts.pop(name))[0], np.ndarray):
            columns[name] = Column(NUMBERS, np.concatenate(chunks), date_format=forms.get(name))
        else:
            text = _TextColumn(file.path, name, chunks, numbers, spelling)
            columns[name] = text.read(kind, forms.get(name), ends)
            totals.update(text.rows_of_totals)

    def text_at(row: int) -> str:
        return " ".join(one.names[one.values[row]] for one in columns.values() if one.names)

    amounts = [column.values for column in columns.values() if column.kind == NUMBERS]
    totals.update(rows_of_sums(amounts, text_at, ends))
    left_out = listed([str(numbers[row] + 1) for row in sorted(totals)]).replace("'", "")
    notes = [f"Rows of totals in {file.path} are left out: {left_out}."] if totals else []
    given, wanted = ({name: columns[name] for name in side} for side in (inputs, targets))
    rows = np.delete(np.arange(len(numbers)), list(totals))
    return Frame(file.path, given, wanted, columns[group] if group else None, numbers, rows, notes)


def _plain_columns(file: Rows, kinds: Kinds, spelling: Spelling) -> dict[str, Column]:
    """Of a few rows in memory, if all their cells have the type of their kind already."""
    cells, columns = file.few_cells(), {}
    for name, kind in kinds.items() if cells else ():
        types = set(map(type, values := cells.get(file.require(name), [[]]))) - {type(None)}
        are_numbers = types <= {int, float} and all(abs(x or 0) <= _LARGEST for x in values)
        if kind == CATEGORIES and types <= {str}:
            names = list(map(spelling.category, values))
            columns[name] = Column.of_categories(names, np.arange(len(names)))
        elif kind == NUMBERS and are_numbers and not spelling.missing:
            columns[name] = Column(NUMBERS, np.array(values, float))
        else:
            return {}
    return columns


def _read_parts(
    file: Rows, kinds: Kinds, spelling: Spelling, forms: dict[str, Any], tries_numbers: bool
) -> tuple[dict[str, list[Any]], np.ndarray]:
    """Each column in batches, as numbers or as text. One that only began as numbers is left out.

    The columns that hold durations are noted in `forms`.
    """
    header = {name: file.require(name) for name in kinds}
    most = min(MAX_ROWS, MAX_CELLS // max(len(file.names), 1))
    parts: dict[str, list[Any]] = {name: [] for name in kinds}
    numbers: list[np.ndarray] = []
    for batch_numbers, batch in filter(lambda found: len(found[0]), file.batches()):
        if batch_numbers[-1] >= most:
            raise too_large(file.path, f"{most:,} rows of {len(file.names):,} columns")
        for name in list(parts):
            cells = batch[header[name]]
            if cells.type.num_fields or re.search("binary|json", str(cells.type)):
                raise UserError(
                    f"in {file.path}, the column {name!r} holds lists, records or bytes.\n"
                    "Give each value a column of its own, or name it in data.drop."
                )
            is_duration = arrow().types.is_duration(cells.type) and kinds[name] != CATEGORIES
            if is_duration and forms.setdefault(name, DURATION) != DURATION:
                raise UserError(
                    f"in {file.path}, the column {name!r} holds durations, and the run took it "
                    "for plain numbers.\nSave it as numbers, in the unit of training."
                )
            if forms.get(name) == DURATION:
                cells = _durations_in_seconds(cells, file.path, name)
            # As text, numbers would take several times the memory.
            if numbers:
                as_numbers = isinstance(parts[name][0], np.ndarray)
            else:
                as_numbers = tries_numbers and _may_be_numbers(cells, kinds[name], spelling)
            parts[name].append(spelling.numbers_in(cells) if as_numbers else _as_text(cells))
            if as_numbers and (np.abs(parts[name][-1]) > _LARGEST).any():
                del parts[name]
        numbers.append(batch_numbers)
    if not numbers:
        raise UserError(f"{file.path} has no rows below its header.\nCheck what has written it.")
    return parts, np.concatenate(numbers)


def _durations_in_seconds(cells: Any, path: Path, name: str) -> Any:
    """Numbers are seconds already. Texts are read as pandas writes them, if it is installed."""
    if _is_numeric(cells) and suffix_of(path) in JSON_SUFFIXES:
        raise UserError(
            f"in {path}, the durations of {name!r} may be seconds or pandas' milliseconds.\n"
            "Save them with to_json(date_format='iso'), or as seconds in a CSV file."
        )
    compute = arrow().compute
    with suppress(ImportError, ValueError, arrow().ArrowNotImplementedError):
        # pandas would take a bare number for nanoseconds.
        if compute.all(compute.match_substring_regex(cells, r"^(-?\d+ day|P-?\d+DT)")).as_py():
            cells = arrow().array(import_module("pandas").to_timedelta(cells.to_pylist()))
    is_duration = arrow().types.is_duration(cells.type)
    return compute.divide(cells, arrow().scalar(timedelta(seconds=1))) if is_duration else cells


def _may_be_numbers(cells: Any, kind: str | None, spelling: Spelling) -> bool:
    if kind not in (NUMBERS, None) or _is_numeric(cells):
        return kind in (NUMBERS, None)
    counts = _commonest(*_distinct(_as_text(cells[:_FIRST_ROWS])), spelling)
    is_in_doubt = not spelling.decimal and _may_have_thousands(list(counts))
    return (kind or _kind_of(counts, spelling)) == NUMBERS and not is_in_doubt


def _commonest(words: Any, places: np.ndarray, spelling: Spelling) -> Counter[str]:
    """The commonest words and their counts, without the marks of a missing number."""
    totals, counts = np.bincount(places), Counter[str]()
    for place in np.argsort(-totals, kind="stable")[:_JUDGED_WORDS].tolist():
        if not spelling.means_no_number(word := (words[place].as_py() or "").strip()):
            counts[word] += int(totals[place])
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
    pattern = re.compile(_WITH_UNIT if len(counts) > _MOST_GRADES else _FORMATTED)
    return NUMBERS if are_most(pattern.fullmatch) else CATEGORIES


def _may_have_thousands(words: list[str]) -> bool:
    """Whether points stand just where they would in 950 and 3.758."""
    return any("." in word for word in words) and all(map(_THOUSANDS.fullmatch, words))


class _TextColumn:
    """A column of text. Each different word is read once."""

    def __init__(
        self, path: Path, name: str, chunks: list[Any], numbers: np.ndarray, spelling: Spelling
    ) -> None:
        self._path, self._name, self._row_numbers, self._spelling = path, name, numbers, spelling
        self._words, self._places = _distinct(arrow().concat_arrays(chunks))
        self.rows_of_totals: list[int] = []
        """Those that have a word such as Total among numbers or dates."""

    def read(self, kind: str | None, date_format: str | None, ends: list[int]) -> Column:
        """`ends` are the rows that may hold totals."""
        counts = _commonest(self._words, self._places, self._spelling)
        if (kind := kind or _kind_of(counts, self._spelling)) == CATEGORIES:
            if len(self._words) > MAX_TEXTS:
                raise UserError(
                    f"in {self._path}, the column {self._name!r} has over {MAX_TEXTS:,} different "
                    "texts, the most that anyrank takes.\nName it in data.drop."
                )
            spelt = list(map(self._spelling.category, self._words.to_pylist()))
            return Column.of_categories(spelt, self._places)
        self.rows_of_totals = [row for row in ends if TOTAL.search(self._text_at(row))]
        return self._dates(date_format) if kind == DATES else self._numbers(list(counts))

    def _by_row(self, by_word: np.ndarray) -> np.ndarray:
        values: np.ndarray = by_word[self._places]
        values[self.rows_of_totals] = np.nan
        return values

    def _numbers(self, commonest: list[str]) -> Column:
        either = "data.decimal=comma for 1.234,5, or data.decimal=point for 1,234.5."
        hundreds = [word for word in commonest if len(word) == 3 and word.isdecimal()]
        if len(hundreds) > 1 and not self._spelling.decimal and _may_have_thousands(commonest):
            raise UserError(
                f"in {self._path}, the column {self._name!r} has {max(commonest, key=len)} beside "
                f"{hundreds[0]}, so its points may stand between thousands.\nAdd {either}"
            )
        values = self._by_row(self._spelling.numbers_in(self._words))
        if (strays := np.flatnonzero(np.abs(values) > _LARGEST)).size:
            raise self._refusal(NUMBERS, strays, f"Write them all without units, and add {either}")
        return Column(NUMBERS, values)

    def _dates(self, before: str | None) -> Column:
        """`before` is the format of the training file."""
        certain = [form for form in (self._spelling.date_format, before, ISO) if form]
        # A few words rule most formats out. The first and the last row may hold totals.
        sample = self._words[1:-1][:_FIRST_DATES]
        of_json = [MILLISECONDS] if suffix_of(self._path) in (*JSON_SUFFIXES, "") else []
        forms, readings = dict.fromkeys([*certain, *of_json, *DATE_FORMATS]), {}
        for form in forms:
            may_fit = not np.isinf(self._spelling.seconds_in(sample, form)).any()
            if may_fit and not np.isinf(values := self._seconds(form)).any():
                readings[form] = values
            # Only the next format, with the day and the month swapped, can give another reading.
            if readings and (form in certain or form not in readings):
                break
        if not readings:
            strays = min((np.flatnonzero(np.isinf(self._seconds(form))) for form in forms), key=len)
            named = override("date_format", "%d/%m/%y")
            raise self._refusal(DATES, strays, f"Write 2024-01-31, or name a format: {named}.")
        (form, values), *others = readings.items()
        for other, seconds in others:
            if (differing := np.flatnonzero(np.abs(seconds - values) > 0)).size:
                raise UserError(
                    f"{self._place(differing[0])}, which may have the day or the month first.\n"
                    f"Add {override('date_format', form)} or {override('date_format', other)}"
                )
        return Column(DATES, values, date_format=form)

    def _seconds(self, form: str) -> np.ndarray:
        return self._by_row(self._spelling.seconds_in(self._words, form))

    def _text_at(self, row: int) -> str:
        return str(self._words[self._places[row]].as_py() or "").strip()[:_LONGEST_WORD]

    def _place(self, row: int) -> str:
        number, text = self._row_numbers[row] + 1, self._text_at(row)
        return f"in {self._path}, row {number:,} of the column {self._name!r} is {text!r}"

    def _refusal(self, kind: str, strays: np.ndarray, advice: str) -> UserError:
        as_missing = override("missing", [*self._spelling.missing, self._text_at(strays[0])])
        return UserError(
            f"{self._place(strays[0])}, which cannot be read as one of its {kind}.\n{advice} If it "
            f"marks a missing value, add {as_missing}. If the column holds categories, name it in "
            "data.categorical."
        )

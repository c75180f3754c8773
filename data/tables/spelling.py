"""How people write numbers, dates and missing values, and how these are read."""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np

from ...trainer.config.schema import DataSettings
from ..rows import arrow

USUALLY_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
"""Among categories these are categories too, since NA may be Namibia."""
_MISSING_AMONG_NUMBERS = (*USUALLY_MISSING, "none", "nat", "-", ".")
_MINUS = "\N{MINUS SIGN}"
_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FLOAT = re.compile(rf"{PLAIN_NUMBER.pattern}|[-+]?inf(inity)?", re.ASCII | re.IGNORECASE)
_FORMATTED = rf"[-+({_MINUS}]?[$€£¥₹]? ?-?[.,]?\d[\d.,{_GAPS}]*([eE][-+]?\d+)?[-)%$€£¥₹]?"
FORMATTED_NUMBER = re.compile(_FORMATTED)
# Other words before a number make it a name, as in "shop 12" or "iOS 14.2".
_CURRENCY = r"(EUR|USD|GBP|CHF|JPY|CNY|INR|[CA][AU]D|[SND][EOK]K|Rs\.?|kr\.?|[A-Z]{1,2}\$) ?"
NUMBER_WITH_UNIT = re.compile(
    rf"([<>~] ?|{_CURRENCY})?{_FORMATTED}([^\W\d]|[°/]){{0,5}}"
    r"|[A-Z]{3} -?[\d.,]+[.,]\d\d|-?[\d.,]+[.,]\d+ [^\W\d]+"
)
_DATE = re.compile(
    r"((\d{4}([-/.])\d\d?\3\d\d?)|\d\d?([-/. ])(\d\d?|[a-z]{3,9})\4(\d\d){1,2}"
    r"|[a-z]{3,9} \d\d?,? \d{4})([T ]\d.*)?",
    re.ASCII | re.IGNORECASE,
)

ISO, MILLISECONDS = "ISO 8601", "milliseconds since 1970"
DATE_FORMATS = (
    ISO,
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_MAX_ZONES = 1000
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
class Spelling:
    """The keys of `data` that say how the cells are written."""

    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] = ()

    @classmethod
    def of(cls, data: DataSettings) -> "Spelling":
        return cls(data.decimal, data.date_format, as_list(data.missing))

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
        values = None
        if is_numeric(cells) or (not self.decimal and cells.type == "string"):
            with suppress(arrow().ArrowInvalid):
                values = _floats(cells)
        if values is None:
            values = self._spelt_numbers(arrow().compute.utf8_trim_whitespace(as_text(cells)))
        if marks := [float(word) for word in self.missing if _FLOAT.fullmatch(word)]:
            values = np.where(np.isin(values, marks), np.nan, values)
        return values

    def _spelt_numbers(self, words: Any) -> np.ndarray:
        compute, valid = arrow().compute, PLAIN_NUMBER.pattern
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
        values = _floats(compute.if_else(is_valid, compute.utf8_ltrim(plain, "+"), "inf"))
        return np.where(self._are_missing(words), np.nan, values)

    def seconds_in(self, words: Any, form: str) -> np.ndarray:
        """The same for dates, as seconds since 1970. One without a time zone is taken as UTC."""
        words = arrow().compute.utf8_trim_whitespace(words)
        is_filled, seconds = ~self._are_missing(words), np.full(len(words), np.nan)
        seconds[is_filled] = _microseconds(words.filter(is_filled), form) / 1e6
        return seconds

    def _are_missing(self, words: Any) -> np.ndarray:
        marks = ["", *_MISSING_AMONG_NUMBERS, *(word.lower() for word in self.missing)]
        lower = arrow().compute.utf8_lower(words.fill_null(""))
        return np.asarray(arrow().compute.is_in(lower, arrow().array(marks)))

    def category(self, text: str | None) -> str:
        """Its one name, whichever program has saved it. A missing one's is empty."""
        name = unicodedata.normalize("NFC", " ".join((text or "").split()))
        if name.lower() in ("true", "false"):
            name = name.lower()
        elif name.endswith("0") and re.fullmatch(r"-?\d+\.0+", name):
            name = name.partition(".")[0]  # pandas writes whole numbers so beside a missing one.
        return "" if name in self.missing else name


def as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def is_numeric(cells: Any) -> bool:
    types = arrow().types
    return any(test(cells.type) for test in (types.is_integer, types.is_floating, types.is_decimal))


def as_text(cells: Any) -> Any:
    if arrow().types.is_time(cells.type) or "extension" in str(cells.type):
        texts = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return arrow().array(texts, "string")
    return cells.cast("string")


def distinct(cells: Any) -> tuple[Any, np.ndarray]:
    """The different texts, of which the empty one stands for null, and each cell's place there."""
    coded = cells.cast("large_string").fill_null("").dictionary_encode()
    coded = coded.combine_chunks() if isinstance(coded, arrow().ChunkedArray) else coded
    return coded.dictionary, coded.indices.to_numpy()


def _floats(cells: Any) -> np.ndarray:
    # Arrow's direct cast of a decimal is not always the nearest float.
    cells = as_text(cells) if arrow().types.is_decimal(cells.type) else cells
    return np.array(cells.cast("float64", safe=False).to_numpy(zero_copy_only=False))


def _microseconds(words: Any, form: str) -> np.ndarray:
    if form == MILLISECONDS:
        values = Spelling().numbers_in(words)
        # A smaller number may count seconds or days, unless it is a midnight.
        is_time = (np.abs(values) >= 1e11) | (np.nan_to_num(values) % 86_400_000 == 0)
        return np.where(is_time & (np.abs(values) < 1e13), values * 1e3, np.inf)
    if form == ISO:
        with suppress(arrow().ArrowInvalid):
            return _floats(words.cast(arrow().timestamp("us")).cast("int64"))
    form = re.sub(r"[ T]%[HI]:%M(:%S(\.%f)?)?( %p)?(%z)?$", "", form.replace("%-", "%"))
    if re.search("%[HIXTc]", form):
        return np.array([_moment(word, form) for word in words.to_pylist()])
    # Days and times of day recur far more often than the two together.
    parts = arrow().compute.extract_regex(words, _DAY_TIME_ZONE)
    (days, of_day), (times, of_time), (zones, of_zone) = map(distinct, parts.flatten())
    midnights = np.array([_moment(day, form) for day in days.to_pylist()], float)
    moments = midnights[of_day] + np.array([*map(_time, times.to_pylist())])[of_time]
    for place, zone in enumerate(zones[:_MAX_ZONES].to_pylist()):
        if zone not in ("", "UTC", "GMT"):
            is_local = (of_zone == place) & np.isfinite(moments)
            moments[is_local] = _in_utc(moments[is_local], zone)
    return np.where(of_zone < _MAX_ZONES, moments, np.inf)


def _in_utc(local: np.ndarray, zone: str) -> np.ndarray | float:
    """`zone` is a name such as CET or Europe/Rome."""
    times = arrow().array(local.astype(np.int64).view("datetime64[us]"))
    try:
        times = arrow().compute.assume_timezone(
            times, zone, ambiguous="latest", nonexistent="latest"
        )
    except arrow().ArrowInvalid:
        return math.inf
    return _floats(times.cast("int64"))


@lru_cache(2**14)
def _moment(text: str, form: str) -> float:
    if form == ISO:
        text, form = re.sub("[/ ]", "-", text), "%Y-%m-%d"
    try:
        moment = datetime.strptime(text, form)
    except (ValueError, re.error):
        return math.inf
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def _time(text: str) -> float:
    """Microseconds since midnight in UTC."""
    if not (found := _TIME.fullmatch(text)):
        return math.inf if text else 0
    hours, minutes, seconds, fraction, half, sign, zone_hours, zone_minutes = found.groups("0")
    hour = int(hours) if half == "0" else int(hours) % 12 + 12 * (half in "pP")
    zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
    whole = 60 * (60 * hour + int(minutes) - zone) + int(seconds)
    return whole * 1e6 + int(fraction[:6].ljust(6, "0"))


def override(key: str, value: str | Iterable[str]) -> str:
    """For a message: the word that sets data.KEY, safe to paste into a shell."""

    def literal(text: str) -> str:
        if re.fullmatch(r"(?!(null|true|false|nan|inf)$)[a-z_][\w.-]*", text, re.ASCII | re.I):
            return text
        return '"' + re.sub(r'(\\*)("|\$\{|\Z)', _escaped, text) + '"'

    written = literal(value) if isinstance(value, str) else f"[{','.join(map(literal, value))}]"
    return shlex.quote(f"data.{key}={written}")


def _escaped(match: re.Match[str]) -> str:
    return match[1] * 2 + (f"\\{match[2]}" if match[2] else "")

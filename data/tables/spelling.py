"""How people write numbers, dates and missing values: patterns, and the SQL that reads them."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

USUALLY_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
"""Among categories these are categories too, since NA may be Namibia."""
_MISSING_AMONG_NUMBERS = (*USUALLY_MISSING, "none", "nat", "-", ".")
_MINUS = "\N{MINUS SIGN}"
_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMATTED = rf"[-+({_MINUS}]?[$€£¥₹]? ?-?[.,]?\d[\d.,{_GAPS}]*([eE][-+]?\d+)?[-)%$€£¥₹]?"
FORMATTED_NUMBER = re.compile(_FORMATTED)
NUMBER_WITH_UNIT = re.compile(rf"[<>~]? ?{_FORMATTED}([^\W\d]|[°/]){{0,5}}")
_DATE = re.compile(
    r"((\d{4}([-/.])\d\d?\3\d\d?)|\d\d?([-/. ])(\d\d?|[a-z]{3,9})\4(\d\d){1,2}"
    r"|[a-z]{3,9} \d\d?,? \d{4})([T ]\d.*)?",
    re.ASCII | re.IGNORECASE,
)

ISO = "ISO 8601"
DATE_FORMATS = (
    ISO,
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_YEAR_1000 = -30_610_224_000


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

    def number_in(self, cell: str) -> str:
        """SQL that gives NaN for a missing number, and infinity for a cell that is none."""
        if not self.decimal:
            return self._or_marker(f"try_cast({cell} AS DOUBLE)", cell)
        point, other = (",", ".") if self.decimal == "comma" else (".", ",")
        gaps = f"[{other}{_GAPS}]"
        # Groups of three only, so that 1.5 among decimal commas is refused and not read as 15.
        valid = rf"[-+]?(\d*|[1-9]\d{{0,2}}({gaps}\d{{3}})+)([{point}]\d*)?([eE][-+]?\d+)?"
        plain = f"replace(regexp_replace({cell}, {sql_text(gaps)}, '', 'g'), '{point}', '.')"
        matches = f"regexp_full_match(trim({cell}), {sql_text(valid)})"
        return self._or_marker(f"CASE WHEN {matches} THEN try_cast({plain} AS DOUBLE) END", cell)

    def seconds_in(self, cell: str, form: str) -> str:
        """The same for a date, as seconds since 1970. One without a time zone is taken as UTC."""
        text = f"trim({cell})"
        if form == ISO:  # A cast alone would read 01/02/03 as a day in the year 1.
            # The cast that heeds a zone is slow, so the usual forms go without.
            seconds = (
                f"CASE WHEN {cell} LIKE '____-__-__' OR {cell} LIKE '____-__-_____:__:__' "
                f"THEN epoch(try_cast({cell} AS TIMESTAMP)) "
                f"WHEN regexp_matches({text}, '^[0-9]{{4}}') "
                f"THEN epoch(try_cast({text} AS TIMESTAMPTZ)) END"
            )
        else:
            times = ("",) if re.search("%-?[HI]", form) else _TIMES
            moment = f"try_strptime({text}, [{', '.join(sql_text(form + t) for t in times)}])"
            # %Y also takes a year of two digits.
            seconds = f"nullif(greatest(epoch({moment}), {_YEAR_1000}), {_YEAR_1000})"
        if self.missing:  # Such as 1900-01-01.
            seconds = f"CASE WHEN NOT {self._is_missing(cell)} THEN {seconds} END"
        return self._or_marker(seconds, cell)

    def _or_marker(self, value: str, cell: str) -> str:
        marker = f"CASE WHEN {self._is_missing(cell)} THEN 'nan' ELSE 'inf' END"
        return f"coalesce({value}, ({marker})::DOUBLE)"

    def _is_missing(self, cell: str) -> str:
        words = ("", *_MISSING_AMONG_NUMBERS, *(word.lower() for word in self.missing))
        return f"coalesce(lower(trim({cell})), '') IN ({', '.join(map(sql_text, words))})"

    def category(self, text: str | None) -> str:
        """Its one name, whichever program has saved it. A missing one's is empty."""
        name = unicodedata.normalize("NFC", " ".join((text or "").split()))
        if name.lower() in ("true", "false"):
            name = name.lower()
        elif name.endswith("0") and re.fullmatch(r"-?\d+\.0+", name):
            name = name.partition(".")[0]  # pandas writes whole numbers so beside a missing one.
        return "" if name in self.missing else name


def sql_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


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

"""The rows of a CSV, TSV, Excel, Parquet, JSON or text file, or of a table in memory."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..general_util import UserError, suggestion
from ..trainer.config import DataSettings
from . import workbook
from .arrays import array_of_series, array_of_values, as_json, as_written, floats_of
from .arrays import arrow as arrow

MAX_COLUMNS, MAX_TABLE_GIB = 10_000, 32
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BLOCK_CHARACTERS, _TOP_CHARACTERS, _TOP_ROWS = 2**22, 2**20, 100
_FEW_ROWS = range(1, 65)
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
# Undecoded bytes become surrogates, and so does half of a JSON escape such as an emoji's.
_SURROGATE = re.compile("[\ud800-\udfff]")
_FILE_ADVICE = "Name one .csv, .xlsx, .parquet, .jsonl or .txt file."
_JSON_ADVICE = "Write one JSON object on each line, or one array of objects."


class Row(NamedTuple):
    place: str
    """Such as "line 3 of chats.jsonl"."""
    cells: dict[str, Any]
    number: int = 0
    """From 0: its index as pandas reads the file, or that of a plain line."""


ArrowBatch = tuple[np.ndarray, dict[str, Any]]
"""Each row's `Row.number`, and an Arrow array for each of the header's names."""


def read_rows(
    path: Path, options: DataSettings, columns: Sequence[str] = (), *, as_lines: bool = False
) -> "Rows":
    """`columns` are the names that the caller hopes for, which show where the header is.

    With `as_lines`, each line is a row whose one cell is its `text`.
    """
    if not (path.is_file() and path.stat().st_size):
        raise UserError(f"{path} does not exist, is no file, or is empty.\n{_FILE_ADVICE}")
    if reader := (_Lines if as_lines else _READERS.get(suffix_of(path))):
        return reader(path, options, columns)
    raise UserError(f"{path} is not named as a file of rows.\n{_FILE_ADVICE}")


def read_table(path: Path, options: DataSettings, columns: Sequence[str]) -> "Rows":
    """For a file that is to be held in memory."""
    if path.is_file() and path.stat().st_size > MAX_TABLE_GIB * 2**30:
        raise too_large(path, f"{MAX_TABLE_GIB} GiB")
    return read_rows(path, options, columns).with_all_names()


def too_large(source: object, limit: str) -> UserError:
    return UserError(
        f"{source} has over {limit}, the most that anyrank reads into memory.\n"
        "Save a part of it, or write a Dataset for data=custom."
    )


def rows_in_memory(data: Any, options: DataSettings, columns: Sequence[str] = ()) -> "Rows":
    """A DataFrame reads as a Parquet file does, and dicts as JSON Lines do, with every row kept."""
    reader = _Dicts if isinstance(data, list | tuple) else _Frame
    return reader(Path("the input"), options, columns, data)


def arrow_table(frame: Any) -> Any:
    """Of a DataFrame, with the levels of its index that have names, for saving as Parquet."""
    rows, types, columns = rows_in_memory(frame, DataSettings()), arrow().types, {}
    for name, cells in next(rows.batches())[1].items():
        # Parquet keeps a column's categories only if they are text.
        is_lost = types.is_dictionary(cells.type) and types.is_primitive(cells.type.value_type)
        columns[name] = cells.cast("string").dictionary_encode() if is_lost else cells
    described = {"index_columns": rows.index_names, "columns": [], "column_indexes": []}
    metadata = {"pandas": json.dumps(described)} if rows.index_names else {}
    return arrow().table(columns, metadata=metadata)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return bool(path.suffix) and suffix_of(path) in _READERS and path.is_file()


@lru_cache(MAX_COLUMNS)
def plain_name(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", "").split())


def refuse_lost_column(
    path: Path, name: str, count: int, problem: str = "is empty", usual_share: float = 0
) -> None:
    """For a column that has the problem in all `count` rows. Chance may explain a few."""
    # Rows come in runs of like ones, so even what training never saw is given a share.
    if max(usual_share, 0.2) ** count < 1e-6:
        raise UserError(
            f"in all {count:,} rows of {path}, the column {name!r} {problem}.\nFill it as the "
            "model needs it, or go on without it by adding data.allow_changed=true."
        )


class Rows:
    """A file's header, and its rows one at a time or in batches. Empty rows are left out.

    It holds no open file. Each pass reads the file afresh, a block at a time.
    """

    index_names: Sequence[str] = ()
    """Those of `names` that hold a DataFrame's index."""
    category_names: Sequence[str] = ()
    """Those that the file declares to be categories."""
    na_is_missing = False
    """Whether a bare NA is read as null, as in a file from R. A caller may turn that off."""
    _layout_advice = ""

    def __init__(
        self, path: Path, options: DataSettings, columns: Sequence[str], data: Any = None
    ) -> None:
        self.path, self.options, self._columns, self._data = path, options, columns, data
        self.is_file = data is None
        """Only from a file are rows left out, such as empty ones and totals."""
        self._read_header()

    def _read_header(self) -> None:
        """Sets `names` as they are written, where the format has a header."""

    @cached_property
    def names(self) -> list[str]:
        """Else the first row's keys, once asked for: a JSON array is read whole for them."""
        return next((list(row.cells) for row in self), [])

    def batches(self, size: int = 2**16) -> Iterator[ArrowBatch]:
        """Of `size` rows, where the format leaves a choice."""
        raise NotImplementedError

    def few_cells(self) -> dict[str, list[Any]]:
        """The columns as Python's values, for a few rows in memory, where Arrow would be slow."""
        return {}

    def with_all_names(self) -> "Rows":
        """The same rows, with `names` that cover every one of them."""
        return self

    def __iter__(self) -> Iterator[Row]:
        asked = {found: name for name in self._columns if (found := self.find(name))}
        for numbers, columns in self.batches(1024):
            values = {
                asked.get(name, name): [as_written(cell, array.type) for cell in array.to_pylist()]
                for name, array in columns.items()
                if name in asked or name not in self.index_names
            }
            for place, number in enumerate(numbers.tolist()):
                cells = {name: column[place] for name, column in values.items()}
                yield Row(f"row {number + 1} of {self.path}", cells, number)

    @cached_property
    def _names_by_plain_name(self) -> dict[str, list[str]]:
        alike = itertools.groupby(sorted(self.names, key=plain_name), plain_name)
        return {plain: list(names) for plain, names in alike}

    def find(self, name: str) -> str | None:
        """Letter case, spaces and underscores count only where they tell two columns apart."""
        alike = self._names_by_plain_name.get(plain_name(name), [])
        return alike[0] if len(alike) == 1 else name if name in alike else None

    def require(self, name: str) -> str:
        """The name as the header spells it."""
        if found := self.find(name):
            return found
        advice = suggestion(name, self.names)[:500] + self._layout_advice
        raise UserError(f"{self.path} has no column {name!r}.\n{advice}")

    def _set_names(self, cells: Sequence[Any]) -> None:
        if len(cells) > MAX_COLUMNS:
            raise too_large(self.path, f"{MAX_COLUMNS:,} columns")
        digits = len(str(len(cells) - 1))
        self.names = [str(cell).strip() or f"column{n:0{digits}}" for n, cell in enumerate(cells)]
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise UserError(
                f"the header of {self.path} has the same name twice: {listed(repeated)}.\n"
                f"Rename or remove one of these columns.{self._layout_advice}"
            )

    def _batch(self, arrays: Sequence[Any], first_number: int) -> ArrowBatch:
        """Without rows that are empty or all dashes, and the headers that joining files leaves."""
        columns = dict(zip(self.names, arrays, strict=True))
        is_void = np.full(len(arrays[0]), self.is_file)
        for name, cells in reversed(columns.items()):
            if not is_void.any() or name in self.index_names:
                continue
            # Each joined file may bring its byte-order mark, which hides a quote after it.
            gap, words = '[ \t\r\n\ufeff"]*', f"{re.escape(name)}|-+" if len(arrays) > 1 else ""
            if str(cells.type) in ("string", "large_string"):
                found = arrow().compute.match_substring_regex(cells, f"^{gap}({words})?{gap}$")
                is_void &= floats_of(found) != 0
            else:
                is_void &= floats_of(cells.is_null()) != 0
        if len(kept := np.flatnonzero(~is_void)) < len(is_void):
            columns = {name: array.take(kept) for name, array in columns.items()}
        return first_number + kept, columns

    @contextmanager
    def _open_text(self, newline: str | None, skipped: int = 0) -> Iterator[TextIO]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            codec = codecs.lookup(self.options.encoding or "utf-8").name
            codec = "utf-8-sig" if codec == "utf-8" else codec
            with (
                opener(self.path, "rt", newline=newline, encoding=codec, errors="surrogateescape")
                if self._data is None
                else io.StringIO(self._data, newline)
            ) as file:
                for _ in range(skipped):
                    file.readline()
                yield file
        except (OSError, EOFError, UnicodeError, LookupError, zlib.error) as error:
            raise UserError(
                f"cannot read {self.path}: {error}.\nCheck its permissions, that it is whole, and "
                "its data.encoding, such as utf-8, cp1252 or utf-16."
            ) from error

    def _checked(self, text: str, line: int) -> str:
        """Refuses text in another encoding. `line` is the number of its first line."""
        if "\0" not in text[:4] and (text.isascii() or not _SURROGATE.search(text)):
            return text
        line += _line_ends(re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0])
        raise UserError(
            f"line {line} of {self.path} is no {self.options.encoding or 'UTF-8'} text.\nName its "
            "encoding. A file from Windows needs data.encoding=cp1252 or data.encoding=utf-16."
        )


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few, for a message."""
    shown = ", ".join(repr(name[:40]) for name in names[:most]) or "none"
    return shown + ", …" * (len(names) > most)


def _line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


class _Parquet(Rows):
    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                yield arrow().parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (OSError, arrow().ArrowException) as error:
            raise UserError(
                f"cannot read {self.path}: {error}\nCheck that it is a whole Parquet file."
            ) from error

    def _read_header(self) -> None:
        with self._open() as file:
            schema = file.schema_arrow
        self._set_names(schema.names)
        described = schema.pandas_metadata or {}
        kinds = {one.get("name"): one.get("pandas_type") for one in described.get("columns", ())}
        self.category_names = [
            name
            for name, field in zip(self.names, schema, strict=True)
            if arrow().types.is_dictionary(field.type) or kinds.get(field.name) == "categorical"
        ]
        # The datasets library keeps the index and drops pandas' description of it.
        index = described.get("index_columns", ())
        self.index_names = [n for n in self.names if n in index or n.startswith("__index_level_")]

    def batches(self, size: int = 2**16) -> Iterator[ArrowBatch]:
        number = 0
        with self._open() as file:
            for batch in file.iter_batches(size, use_threads=False):
                yield self._batch(batch.columns, number)
                number += len(batch)


class _Frame(Rows):
    def _read_header(self) -> None:
        index = [n for n in self._data.index.names if n is not None and n not in self._data]
        self._data = self._data.reset_index(index) if index else self._data
        self.index_names = list(map(str, index))
        self._set_names(self._data.columns)

    def few_cells(self) -> dict[str, list[Any]]:
        columns = self._data.to_numpy(object).T if len(self._data) in _FEW_ROWS else ()
        return {n: list(map(as_json, cells)) for n, cells in zip(self.names, columns, strict=False)}

    def batches(self, size: int = 2**16) -> Iterator[ArrowBatch]:
        yield self._batch([array_of_series(cells) for _, cells in self._data.items()], 0)


class _Delimited(Rows):
    """CSV and TSV. Every cell is text, or else null: an empty one, and R's bare NA."""

    _layout_advice = (
        " If the header is misread, give the number of lines above it in data.skip_rows, or what "
        "separates the cells in data.delimiter."
    )

    def _read_header(self) -> None:
        given = (self.options.delimiter or "").replace("\\t", "\t")
        if given and (len(given.encode()) > 1 or given in '"\r\n'):
            raise UserError(f"data.delimiter is {given!r}.\nGive one ASCII character, such as ';'.")
        skipped = self.options.skip_rows or 0
        with self._open_text("", skipped) as file:
            top = self._checked(file.read(_TOP_CHARACTERS), skipped + 1)
        lines = list(itertools.islice(io.StringIO(top, newline=""), 10 * _TOP_ROWS))
        layouts = [found for mark in given or _DELIMITERS for found in self._layouts(lines, mark)]
        if not layouts:
            raise UserError(f"{self.path} has no header.\nName its columns in its first line.")
        _, delimiter, start, end, header = max(layouts, key=lambda layout: layout[0])
        self._delimiter = delimiter if len(header) > 1 else given or _NO_DELIMITER
        self._lines_above = skipped + end
        # R quotes every name and every text, so its bare NA cannot be Namibia.
        self.na_is_missing = "".join(lines[start:end]).count('"') >= 2 * len(header) and any(
            '"' in line for line in lines[end:]
        )
        self._set_names(header)

    def _layouts(self, lines: list[str], delimiter: str) -> Iterator[tuple[Any, ...]]:
        """For each row that may be the header: how likely that is, its lines and its cells."""
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
        start, rows = 0, []
        with suppress(csv.Error):  # A huge cell, below which no header is.
            for cells in itertools.islice(reader, _TOP_ROWS):
                rows += [(start, reader.line_num, cells)] if "".join(cells).strip() else []
                start = reader.line_num
        widths = Counter(len(cells) for *_, cells in rows)
        hoped_for = set(map(plain_name, self._columns))
        for start, end, cells in rows if self.options.skip_rows is None else rows[:1]:
            below = {(len(row), row[-1].strip()) for first, _, row in rows if first >= end}
            if len(cells) > 1 and below == {(len(cells) + 1, "")}:
                cells = [*cells, ""]  # Every row but the header ends in a delimiter.
            found = len(hoped_for.intersection(map(plain_name, cells)))
            is_usual = widths[len(cells)] == max(widths.values())
            yield (found, is_usual, len(cells), -start), delimiter, start, end, cells

    def batches(self, size: int = 2**16) -> Iterator[ArrowBatch]:
        number, line = 0, self._lines_above + 1
        with self._open_text("", self._lines_above) as file:
            while text := file.read(_BLOCK_CHARACTERS * (1 + len(self.names) // 1000)):
                text += file.readline()
                text = self._whole_rows(text, file, line) if '"' in text else text
                table = self._parsed(self._checked(text, line), line)
                for batch in table.combine_chunks().to_batches():
                    yield self._batch(batch.columns, number)
                number, line = number + len(table), line + _line_ends(text)

    def _whole_rows(self, text: str, file: TextIO, line: int) -> str:
        """Reads on until the last row ends, and leaves no quote that Arrow would misread."""
        is_tsv = self._delimiter == "\t" or suffix_of(self.path) in (".tsv", ".tab")
        ends, parts, at = re.escape(self._delimiter) + r"\r\n", list[str](), 0
        # Cells that are quoted within a line, and those that do not begin with a quote.
        usual: Any = re.compile(
            rf'(?:"[^"\r\n]*+(?:""[^"\r\n]*+)*"(?![^{ends}])|[^"]*[{ends}]|(?! *")[^{ends}]++)*'
        )
        quoted = re.compile(rf' *("[^"]*+(?:""[^"]*+)*)(?:(") *(?![^{ends}])|\Z)')
        while (start := usual.match(text, at).end()) < len(text):
            cell = quoted.match(text, start)
            if cell and not cell[2] and (more := file.read(len(cell[1]))):
                text += more + file.readline()
                continue
            parts.append(text[at:start])
            if cell and cell[2] and not (is_tsv and self._joins_rows(text, cell)):
                at, written = cell.end(), cell[1]
            elif is_tsv or self._delimiter == _NO_DELIMITER or text[start] == " ":
                at = next(re.compile(rf"[^{ends}]*").finditer(text, start)).end()
                written = '"' + text[start:at].replace('"', '""')
            else:
                raise UserError(
                    f"in line {line + _line_ends(text[:start])} of {self.path}, a quote begins a "
                    "cell and does not end it.\nQuote the whole cell, and double the quotes in it."
                )
            parts.append(written + '"')
        return "".join([*parts, text[at:]])

    def _joins_rows(self, text: str, cell: re.Match[str]) -> bool:
        """A TSV need not quote, so lines that are each a whole row stay rows between two quotes."""
        before = text[text.rfind("\n", 0, cell.start()) + 1 : cell.start()].rpartition("\r")[2]
        after = next(re.compile(r"[^\r\n]*").finditer(text, cell.end()))[0]
        lines = re.split(r"[\r\n]+", before + cell[0] + after)
        return len(lines) > 1 and {n.count(self._delimiter) + 1 for n in lines} == {len(self.names)}

    def _parsed(self, text: str, line: int) -> Any:
        pa, encoded, uneven = arrow(), text.encode(), []

        def skip(row: Any) -> str:
            if row.text.replace(self._delimiter, "").strip():
                uneven.append(row)
            return "skip"

        table = pa.csv.read_csv(
            pa.py_buffer(encoded),
            pa.csv.ReadOptions(
                use_threads=False, column_names=self.names, block_size=len(encoded) + 8
            ),
            pa.csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=skip
            ),
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self.names, pa.string()),
                null_values=["", "NA"] if self.na_is_missing else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        for row in uneven:
            found = re.search(rf"(?<![^\r\n]){re.escape(row.text)}(?![^\r\n])", text)
            raise UserError(
                f"line {line + _line_ends(text[: found.start() if found else 0])} of {self.path} "
                f"has {row.actual_columns:,} cells, and the header has {len(self.names):,}: "
                f"{row.text[:80]!r}.\nCorrect or remove it, and quote a cell that holds "
                f"{self._delimiter!r}.{self._layout_advice}"
            )
        return table


class _Workbook(_Delimited):
    """A sheet is read as the CSV file that it would be saved as, whose text is `_data`."""

    def _read_header(self) -> None:
        self._data = workbook.as_csv(self.path, self.options)
        self.options = replace(self.options, delimiter=",")
        super()._read_header()


class _Lines(Rows):
    def __iter__(self) -> Iterator[Row]:
        with self._open_text(None, skipped := self.options.skip_rows or 0) as file:
            for line, text in enumerate(file, skipped + 1):
                if not text.isspace():
                    cells = {"text": self._checked(text, line).removesuffix("\n")}
                    yield Row(f"line {line} of {self.path}", cells, line - 1)


class _Json(_Lines):
    """An object on each line, or one array of objects, which is read whole."""

    def __iter__(self) -> Iterator[Row]:
        for number, (place, cells) in enumerate(self._values()):
            if not isinstance(cells, dict):
                raise UserError(f"{place} is no JSON object.\n{_JSON_ADVICE}")
            yield Row(place, cells, number)

    def _values(self) -> Iterator[tuple[str, Any]]:
        with self._open_text(None) as file:
            if (start := file.read(1024)).lstrip().startswith("["):
                items = _decoded(str(self.path), self._checked(start + file.read(), 1))
                return ((f"row {n} of {self.path}", item) for n, item in enumerate(items, 1))
        # Each of several joined files may bring its byte-order mark.
        lines = super().__iter__()
        return ((at, _decoded(at, line["text"].lstrip("\ufeff"))) for at, line, _ in lines)

    def with_all_names(self) -> Rows:
        """The rows' keys may differ, so they are all read now, and kept for `batches`."""
        rows, self._keys, self._parts = iter(self), dict[str, None](), []
        while some := list(itertools.islice(rows, 2**13)):
            self._keys |= (found := dict.fromkeys(key for row in some for key in row.cells))
            self._set_names(list(self._keys))
            arrays = {key: array_of_values([row.cells.get(key) for row in some]) for key in found}
            self._parts.append((some[0].number, len(some), arrays))
        return self

    def batches(self, size: int = 2**16) -> Iterator[ArrowBatch]:
        for first, count, arrays in self._parts if self._keys else ():
            yield self._batch([arrays.get(key, arrow().nulls(count)) for key in self._keys], first)


class _Dicts(_Json):
    def few_cells(self) -> dict[str, list[Any]]:
        rows = [row.cells for row in self] if len(self._data) in _FEW_ROWS else []
        return {key: [row.get(key) for row in rows] for key in self._keys if rows}

    def _values(self) -> Iterator[tuple[str, Any]]:
        for number, cells in enumerate(self._data, 1):
            if not isinstance(cells, Mapping):
                raise UserError(f"row {number} of {self.path} is no dict.\nName its columns.")
            yield f"row {number} of {self.path}", {str(n): as_json(c) for n, c in cells.items()}


def _decoded(place: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is no valid JSON: {error}.\n{_JSON_ADVICE}") from error
    if re.search(r"\\u[dD]", text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise UserError(f"{place} has half of a character's \\u escapes.\nComplete or remove it.")
    return value


_READERS: dict[str, type[Rows]] = {
    **dict.fromkeys(("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data"), _Delimited),
    **dict.fromkeys((".parquet", ".pq"), _Parquet),
    **dict.fromkeys(JSON_SUFFIXES, _Json),
    **dict.fromkeys(workbook.SUFFIXES, _Workbook),
}

"""The rows of a CSV, TSV, Excel, Parquet, JSON or text file, or of a table in memory."""

import codecs
import csv
import difflib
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
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..general_util.errors import UserError
from ..trainer.config.schema import DataSettings
from . import workbook

MAX_COLUMNS, MAX_LINE_CHARACTERS = 10_000, 2**25
_BLOCK_CHARACTERS, _TOP_CHARACTERS, _TOP_ROWS = 2**22, 2**20, 100
_FEW_ROWS = range(1, 65)
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Undecoded bytes become surrogates, and so does half of a JSON escape such as an emoji's.
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_ADVICE = "Write one JSON object on each line, or one array of objects."
# Rows come in runs of like ones, so even what training never saw is given this share.
_LEAST_SHARE, _LEAST_CHANCE = 0.2, 1e-6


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
    """`options` give the encoding, the delimiter and the lines to skip, or leave them open.

    `columns` are the names that the caller hopes for, which show where the header is.
    With `as_lines`, each line is a row whose one cell is its `text`.
    """
    if not (path.is_file() and path.stat().st_size):
        cause = (
            "is empty" if path.is_file() else "is no file" if path.exists() else "does not exist"
        )
        raise UserError(f"{path} {cause}.\nName one CSV, Excel, Parquet, JSON Lines or text file.")
    if reader := (_Lines if as_lines else _READERS.get(suffix_of(path))):
        return reader(path, options, columns)
    raise UserError(
        f"{path} is not named as a file of rows.\nSave it as .csv, .xlsx, .parquet, .jsonl or .txt."
    )


def rows_in_memory(data: Any, options: DataSettings, columns: Sequence[str] = ()) -> "Rows":
    """A DataFrame or an Arrow table reads as a Parquet file does, and dicts as JSON Lines do.

    But every row is kept, so that answers line up.
    """
    reader = _Dicts if isinstance(data, list | tuple) else _Frame
    return reader(Path("the input"), options, columns, data)


def arrow_table(frame: Any) -> Any:
    """Of a DataFrame, with the levels of its index that have names, for saving as Parquet."""
    if not hasattr(frame, "iloc"):
        return arrow().table(frame)
    rows, types, columns = _Frame(Path("the input"), DataSettings(), (), frame), arrow().types, {}
    for name, cells in next(rows.batches())[1].items():
        # Parquet keeps a column's categories only if they are text.
        is_lost = types.is_dictionary(cells.type) and types.is_primitive(cells.type.value_type)
        columns[name] = cells.cast("string").dictionary_encode() if is_lost else cells
    described = {"index_columns": rows.index_names, "columns": [], "column_indexes": []}
    metadata = {"pandas": json.dumps(described)} if rows.index_names else {}
    return arrow().table(columns, metadata=metadata)


def floats_of(cells: Any) -> np.ndarray:
    """Of an Arrow array, with NaN for null. `to_numpy` would import pandas, which takes 0.4 s."""
    cells = cells if cells.type == "double" else cells.cast("double", safe=False)
    if cells.null_count:
        return arrow().record_batch([cells], [""]).to_tensor(null_to_nan=True).to_numpy()[:, 0]
    return np.frombuffer(cells.buffers()[1] or b"", float, len(cells), 8 * cells.offset)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return bool(path.suffix) and suffix_of(path) in _READERS and path.is_file()


@lru_cache(MAX_COLUMNS)
def plain_name(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", "").split())


@cache
def arrow() -> Any:
    """pyarrow, which is optional and slow to import."""
    try:
        import pyarrow.compute
        import pyarrow.csv
        import pyarrow.parquet
    except ModuleNotFoundError as error:
        raise UserError("reading a table needs pyarrow.\nRun: pip install pyarrow") from error
    return pyarrow


def too_large(source: object, limit: str) -> UserError:
    return UserError(
        f"{source} has over {limit}, the most that anyrank reads into memory.\n"
        "Save a part of it, or write a Dataset and use data=custom."
    )


def refuse_lost_column(
    path: Path, name: str, count: int, problem: str = "is empty", usual_share: float = 0
) -> None:
    """For a column that has the problem in all `count` rows. Chance may explain a few."""
    if max(usual_share, _LEAST_SHARE) ** count < _LEAST_CHANCE:
        raise UserError(
            f"in all {count:,} rows of {path}, the column {name!r} {problem}.\nFill it as the "
            "model needs it, or go on without it by adding data.allow_changed=true."
        )


class Rows:
    """A file's header, and its rows one at a time or in batches. Empty rows are left out.

    It holds no open file. Each pass reads the file afresh, a block at a time.
    """

    names: list[str]
    """The header as written. For JSON, the first row's keys."""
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
        self.names = ["text"]  # For a format without a header.

    def batches(
        self, size: int = 2**16, names: Sequence[str] | None = None
    ) -> Iterator[ArrowBatch]:
        """Of `size` rows, and only of the columns in `names`, where the format leaves a choice."""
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
                asked.get(name, name): [_as_written(cell, array.type) for cell in array.to_pylist()]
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
        shown = ", ".join(repr(other[:40]) for other in self.names[:20])
        near = "".join(
            f"Did you mean {n}? " for n in difflib.get_close_matches(name, self.names, 1)
        )
        raise UserError(
            f"{self.path} has no column {name!r}.\n{near}Its header is read as {shown}"
            f"{', …' * (len(self.names) > 20)}.{self._layout_advice}"
        )

    def _set_header(self, cells: Sequence[str]) -> None:
        if len(cells) > MAX_COLUMNS:
            raise too_large(self.path, f"{MAX_COLUMNS:,} columns")
        digits = len(str(len(cells) - 1))
        self.names = [cell.strip() or f"column{n:0{digits}}" for n, cell in enumerate(cells)]
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise UserError(
                f"the header of {self.path} has the same name twice: {repeated[0][:80]!r}.\n"
                f"Rename or remove one of these columns.{self._layout_advice}"
            )

    def _batch(self, arrays: Sequence[Any], first_number: int) -> ArrowBatch:
        """Without the empty rows, and the headers that joining files leaves among the rows."""
        columns, is_void = dict(zip(self.names, arrays, strict=True)), np.ones(len(arrays[0]), bool)
        data = {name: array for name, array in columns.items() if name not in self.index_names}
        for name, cells in reversed(data.items()):
            if not is_void.any():
                break
            if str(cells.type) in ("string", "large_string"):
                # Each joined file may bring its byte-order mark, which hides a quote after it.
                gap, word = '[ \t\r\n\ufeff"]*', re.escape(name) * (len(data) > 1)
                found = arrow().compute.match_substring_regex(cells, f"^{gap}({word})?{gap}$")
                is_void &= floats_of(found) != 0
            else:
                is_void &= floats_of(cells.is_null()) != 0
        if len(kept := np.flatnonzero(~is_void)) < len(is_void):
            columns = {name: array.take(kept) for name, array in columns.items()}
        return first_number + kept, columns

    def _decoding(self, newline: str | None) -> Any:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        codec = codecs.lookup(self.options.encoding or "utf-8").name
        codec = "utf-8-sig" if codec == "utf-8" else codec
        return opener(self.path, "rt", newline=newline, encoding=codec, errors="surrogateescape")

    @contextmanager
    def _open_text(self, newline: str | None, skipped: int = 0) -> Iterator[TextIO]:
        try:
            with self._decoding(newline) as file:
                for line in range(skipped):
                    self._rest_of_line(file, line + 1)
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
        likely = "utf-16" if "\0" in text[:99] else "cp1252"
        raise UserError(
            f"line {line} of {self.path} is no {self.options.encoding or 'UTF-8'} text.\nName "
            f"its encoding, such as data.encoding={likely} for a file from Windows, or save it "
            "as UTF-8."
        )

    def _rest_of_line(self, file: TextIO, line: int) -> str:
        if len(text := file.readline(MAX_LINE_CHARACTERS)) == MAX_LINE_CHARACTERS:
            raise UserError(
                f"line {line} of {self.path} has over {MAX_LINE_CHARACTERS:,} characters.\n"
                "Give each sample a line of its own."
            )
        return text


def _line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _as_written(value: Any, kind: Any) -> Any:
    """Parquet gives every record the fields of all the others, as nulls. They are taken out."""
    if isinstance(value, dict):
        return {k: _as_written(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and arrow().types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


class _Parquet(Rows):
    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                yield arrow().parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (OSError, arrow().ArrowException) as error:
            raise UserError(
                f"cannot read {self.path}: {str(error).rstrip('.')}.\n"
                "Check that it is a whole Parquet file."
            ) from error

    def _read_header(self) -> None:
        with self._open() as file:
            schema = file.schema_arrow
        self._set_header(schema.names)
        described = schema.pandas_metadata or {}
        index = described.get("index_columns", ())
        kinds = {one.get("name"): one.get("pandas_type") for one in described.get("columns", ())}
        self.category_names = [
            name
            for name, field in zip(self.names, schema, strict=True)
            if arrow().types.is_dictionary(field.type) or kinds.get(field.name) == "categorical"
        ]
        # The datasets library keeps the index and drops pandas' description of it.
        self.index_names = [n for n in self.names if n in index or n.startswith("__index_level_")]

    def batches(
        self, size: int = 2**16, names: Sequence[str] | None = None
    ) -> Iterator[ArrowBatch]:
        number = 0
        with self._open() as file:
            for batch in file.iter_batches(size, use_threads=False):
                yield self._batch(batch.columns, number)
                number += len(batch)


class _Frame(Rows):
    def _read_header(self) -> None:
        frame = self._data
        if hasattr(frame, "iloc"):
            index = [name for name in frame.index.names if name is not None and name not in frame]
            self._labels, self.index_names = [*frame.columns.tolist(), *index], [*map(str, index)]
        else:
            self._data = arrow().table(frame)
            self._labels = self._data.column_names
        self._set_header(list(map(str, self._labels)))

    def _whole_column(self, name: str) -> Any:
        frame, label, pa = self._data, self._labels[self.names.index(name)], arrow()
        cells = frame.index.get_level_values(label) if name in self.index_names else frame[label]
        try:
            array = pa.array(cells.values, from_pandas=True) if hasattr(frame, "iloc") else cells
        except (pa.ArrowException, OverflowError):
            array = _array(list(map(_as_json, cells)))
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    def few_cells(self) -> dict[str, list[Any]]:
        if not (hasattr(self._data, "iloc") and len(self._data) in _FEW_ROWS):
            return {}
        columns = zip(self.names, self._data.to_numpy(object).T, strict=False)
        return {name: list(map(_as_json, cells)) for name, cells in columns}

    def batches(
        self, size: int = 2**16, names: Sequence[str] | None = None
    ) -> Iterator[ArrowBatch]:
        wanted = self.names if names is None else names
        yield np.arange(len(self._data)), {name: self._whole_column(name) for name in wanted}


class _Dicts(_Frame):
    def _read_header(self) -> None:
        if odd := [n for n, cells in enumerate(self._data, 1) if not isinstance(cells, Mapping)]:
            raise UserError(f"row {odd[0]} of {self.path} is no dict.\nName its columns.")
        self._labels = list(dict.fromkeys(itertools.chain.from_iterable(self._data)))
        self._set_header(list(map(str, self._labels)))

    def _cells(self, name: str) -> list[Any]:
        label = self._labels[self.names.index(name)]
        return [_as_json(cells.get(label)) for cells in self._data]

    def _whole_column(self, name: str) -> Any:
        return _array(self._cells(name))

    def few_cells(self) -> dict[str, list[Any]]:
        return {name: self._cells(name) for name in self.names if len(self._data) in _FEW_ROWS}

    def __iter__(self) -> Iterator[Row]:
        for number, cells in enumerate(self._data):
            plain = {str(name): _as_json(cell) for name, cell in cells.items()}
            yield Row(f"row {number + 1} of {self.path}", plain, number)


class _Delimited(Rows):
    """CSV and TSV. Every cell is text, or else null: an empty one, and R's bare NA."""

    _layout_advice = (
        " If that is not the header, give the number of lines above it in data.skip_rows, or what "
        "separates the cells in data.delimiter."
    )

    def _read_header(self) -> None:
        skipped, given = self.options.skip_rows or 0, self.options.delimiter
        given = "\t" if given == "\\t" else given
        if given and (len(given.encode()) > 1 or given in '"\r\n'):
            raise UserError(f"data.delimiter is {given!r}.\nGive one ASCII character, such as ';'.")
        with self._open_text("", skipped) as file:
            top = self._checked(file.read(_TOP_CHARACTERS), skipped + 1)
        lines = list(itertools.islice(io.StringIO(top, newline=""), 10 * _TOP_ROWS))
        layouts = [found for mark in given or _DELIMITERS for found in self._layouts(lines, mark)]
        if not layouts:
            raise UserError(f"{self.path} has no header.\nName its columns in its first line.")
        _, delimiter, start, end, header = max(layouts, key=lambda layout: layout[0])
        self._set_header(header)
        self._delimiter = delimiter if len(header) > 1 else given or _NO_DELIMITER
        self._has_loose_quotes = self._delimiter == "\t" or suffix_of(self.path) in (".tsv", ".tab")
        self._lines_above = skipped + end
        # R quotes every name and every text, so its bare NA cannot be Namibia.
        self.na_is_missing = "".join(lines[start:end]).count('"') >= 2 * len(header) and any(
            '"' in line for line in lines[end:]
        )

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
            found = len(hoped_for.intersection(map(plain_name, cells)))
            is_usual = widths[len(cells)] == max(widths.values())
            yield (found, is_usual, len(cells), -start), delimiter, start, end, cells

    def batches(
        self, size: int = 2**16, names: Sequence[str] | None = None
    ) -> Iterator[ArrowBatch]:
        number, line = 0, self._lines_above + 1
        with self._open_text("", self._lines_above) as file:
            while text := file.read(_BLOCK_CHARACTERS * (1 + len(self.names) // 1000)):
                text += self._rest_of_line(file, line)
                text = self._whole_rows(text, file, line) if '"' in text else text
                table = self._parsed(self._checked(text, line), line)
                for batch in table.combine_chunks().to_batches():
                    yield self._batch(batch.columns, number)
                number, line = number + len(table), line + _line_ends(text)

    def _whole_rows(self, text: str, file: TextIO, line: int) -> str:
        """Reads on until the last row ends, and leaves no quote that Arrow would misread."""
        ends = re.escape(self._delimiter) + r"\r\n"
        # Cells that are quoted within a line, and quotes in the middle of a cell.
        usual: Any = re.compile(
            rf'(?:[^"]++|(?<![^{ends}])"[^"\n\r]*+(?:""[^"\n\r]*+)*"(?![^{ends}])'
            rf'|(?<=[^{ends} ])"|(?<=[^{ends} ] )")*'
        )
        quoted = re.compile(rf'("[^"]*+(?:""[^"]*+)*)(?:(") *(?![^{ends}])|\Z)')
        unquoted: Any = re.compile(rf"[^{ends}]*")
        parts, copied, at = list[str](), 0, 0
        while (at := usual.match(text, at).end()) < len(text):
            start = at
            while start and text[start - 1] == " " != self._delimiter:
                start -= 1
            if start and text[start - 1] not in (self._delimiter, "\r", "\n"):
                at += 1
                continue
            while (cell := quoted.match(text, at)) and not cell[2]:
                if len(cell[1]) > MAX_LINE_CHARACTERS or not (more := file.read(len(cell[1]))):
                    break
                text += more + self._rest_of_line(file, line)
            if cell and cell[2] and not self._joins_rows(text, cell):
                at, written = cell.end(), cell[1] + '"'
            elif self._has_loose_quotes or self._delimiter == _NO_DELIMITER or start < at:
                at = unquoted.match(text, at).end()
                written = '"' + text[start:at].replace('"', '""') + '"'
            else:
                raise UserError(
                    f"in line {line + _line_ends(text[:at])} of {self.path}, a quote begins a cell "
                    "and does not end it.\nPut the whole cell in quotes, and double those in it."
                )
            parts += text[copied:start], written
            copied = at
        return "".join([*parts, text[copied:]])

    def _joins_rows(self, text: str, cell: re.Match[str]) -> bool:
        """A TSV need not quote, so lines that are each a whole row stay rows between two quotes."""
        if not (self._has_loose_quotes and _line_ends(cell[0])):
            return False
        before = text[text.rfind("\n", 0, cell.start()) + 1 : cell.start()].rpartition("\r")[2]
        after = next(re.compile(r"[^\r\n]*").finditer(text, cell.end()))[0]
        lines = re.split(r"[\r\n]+", before + cell[0] + after)
        return all(line.count(self._delimiter) == len(self.names) - 1 for line in lines)

    def _parsed(self, text: str, line: int) -> Any:
        pa, encoded, uneven = arrow(), text.encode(), []

        def skip(row: Any) -> str:
            if row.text.replace(self._delimiter, "").strip():
                uneven.append(row)
            return "skip"

        blocks = pa.csv.ReadOptions(
            use_threads=False, column_names=self.names, block_size=len(encoded) + 8
        )
        layout = pa.csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=skip
        )
        cells = pa.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(self.names, pa.string()),
            null_values=["", "NA"] if self.na_is_missing else [""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        table = pa.csv.read_csv(pa.py_buffer(encoded), blocks, layout, cells)
        for row in uneven:
            found = re.search(rf"(?<![^\r\n]){re.escape(row.text)}(?![^\r\n])", text)
            raise UserError(
                f"line {line + _line_ends(text[: found.start() if found else 0])} of {self.path} "
                f"has {row.actual_columns:,} cells, and the header has {len(self.names):,}: "
                f"{row.text[:80]!r}.\nCorrect or remove it, and quote a cell that holds "
                f"{self._delimiter!r}. data.delimiter and data.skip_rows say how the file is laid "
                "out."
            )
        return table


class _Workbook(_Delimited):
    """A sheet is read as the CSV file that it would be saved as."""

    def _read_header(self) -> None:
        self._text = workbook.as_csv(self.path, self.options)
        self.options = replace(self.options, delimiter=",")
        super()._read_header()

    def _decoding(self, newline: str | None) -> Any:
        return io.StringIO(self._text, newline)


class _Lines(Rows):
    def __iter__(self) -> Iterator[Row]:
        with self._open_text(None, line := self.options.skip_rows or 0) as file:
            while text := self._rest_of_line(file, line := line + 1):
                if not text.isspace():
                    text = self._checked(text, line).removesuffix("\n")
                    yield Row(f"line {line} of {self.path}", {"text": text}, line - 1)


class _Json(_Lines):
    """An object on each line, or one array of objects, which is read whole."""

    def _read_header(self) -> None:
        with self._open_text(None) as file:
            self._is_array = file.read(1024).lstrip().startswith("[")

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return next((list(row.cells) for row in self), [])

    def __iter__(self) -> Iterator[Row]:
        if self._is_array:
            with self._open_text(None) as file:
                items = _decoded(str(self.path), self._checked(file.read(), 1))
            values = ((f"row {n} of {self.path}", item) for n, item in enumerate(items, 1))
        else:  # Each of several joined files may bring its byte-order mark.
            lines = super().__iter__()
            values = ((at, _decoded(at, line["text"].lstrip("\ufeff"))) for at, line, _ in lines)
        for number, (place, cells) in enumerate(values):
            if not isinstance(cells, dict):
                raise UserError(f"{place} is no JSON object.\n{_JSON_ADVICE}")
            yield Row(place, cells, number)

    def with_all_names(self) -> Rows:
        """The rows' keys may differ, so they are all read now, and kept for `batches`."""
        rows, self._keys, self._parts = iter(self), dict[str, None](), []
        while some := list(itertools.islice(rows, 2**13)):
            self._keys |= (found := dict.fromkeys(key for row in some for key in row.cells))
            self._set_header(list(self._keys))
            arrays = {key: _array([row.cells.get(key) for row in some]) for key in found}
            self._parts.append((some[0].number, len(some), arrays))
        return self

    def batches(
        self, size: int = 2**16, names: Sequence[str] | None = None
    ) -> Iterator[ArrowBatch]:
        for first, count, arrays in self._parts if self._keys else ():
            yield self._batch([arrays.get(key, arrow().nulls(count)) for key in self._keys], first)


def _as_json(value: Any) -> Any:
    """NumPy's numbers as Python's, and None for NaN and for pandas' NA and NaT."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind != "m":
        value = str(value) if value.dtype.kind == "M" else value.tolist()
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def _decoded(place: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = f" of line {error.lineno}" if error.lineno > 1 else ""
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}{line}"
        raise UserError(f"{place} is no valid JSON: {cause}.\n{_JSON_ADVICE}") from error
    except (ValueError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has a huge number"
        raise UserError(f"{place} {cause}.\n{_JSON_ADVICE}") from error
    if re.search(r"\\u[dD]", text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise UserError(f"{place} has half of a character's \\u escapes.\nComplete or remove it.")
    return value


def _array(values: list[Any]) -> Any:
    """Values of several types become text, as they would be in a CSV file."""
    pa, types = arrow(), set(map(type, values)) - {type(None)}
    if types & {list, dict}:
        return pa.array([None if value is None else [] for value in values], pa.list_(pa.null()))
    if len(types) < 2 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values])


_READERS: dict[str, type[Rows]] = {
    **dict.fromkeys(("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data"), _Delimited),
    **dict.fromkeys((".parquet", ".pq"), _Parquet),
    **dict.fromkeys(JSON_SUFFIXES, _Json),
    **dict.fromkeys(workbook.SUFFIXES, _Workbook),
}

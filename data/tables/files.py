"""A CSV, TSV, Parquet or JSON Lines file, as DuckDB reads it."""

import glob
import gzip
import importlib
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...general_util.errors import UserError, suggestion
from .spelling import sql_text

MAX_ROWS, MAX_COLUMNS, MAX_CELLS, MAX_FILE_BYTES = 100_000_000, 10_000, 2 * 10**9, 32 * 2**30
_FORMATS = {
    **dict.fromkeys(("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
_DELIMITERS, _FIRST_ROWS, _MAX_LINE_BYTES = ",;\t|", 100, 2**21
# It must download no extension, and spill nothing into the working directory.
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)")


@dataclass(frozen=True)
class Dialect:
    """The keys of `data` that say how a CSV file is laid out. DuckDB finds what they leave open."""

    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int | None = None


def is_table(path: Path) -> bool:
    return bool(path.suffix) and _format_of(path) is not None and path.is_file()


def _format_of(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


class TableFile:
    """In queries, #1 is the file's first column, and `cells` is the table that `store` made.

    Rows keep the file's order, and those that are wholly empty are left out.
    """

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.path, self._dialect, self._format = path, dialect, _format_of(path)
        self.rows = 0
        try:
            self._duckdb: Any = importlib.import_module("duckdb")
        except ModuleNotFoundError as error:
            raise UserError("reading a table needs DuckDB.\nRun: pip install duckdb") from error
        self._check_file()

    def __enter__(self) -> "TableFile":
        threads = {"threads": torch.get_num_threads()}
        self._connection = self._duckdb.connect(config=_SETTINGS | threads)
        try:
            self.query("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            described = self.query(f"DESCRIBE FROM {self._reading()}")
            self.names = [name.strip() for name, *_ in described]
            self._types = [kind for _, kind, *_ in described]
            self._check_size()
        except BaseException:
            self._connection.close()
            raise
        return self

    def __exit__(self, *_details: object) -> None:
        self._connection.close()

    def _reading(self, *options: str) -> str:
        # Otherwise a folder such as fold=0 would add a column.
        given, dialect = ["hive_partitioning = false", *options], self._dialect
        if self._format == "csv":
            given.append("""all_varchar = true, quote = '"', escape = '"', comment = ''""")
            given += ["header = true"] * (not options)
            given += [f"encoding = {sql_text(dialect.encoding)}"] if dialect.encoding else []
            given += [f"delim = {sql_text(dialect.delimiter)}"] if dialect.delimiter else []
            given += [f"skip = {dialect.skip_rows}"] if dialect.skip_rows is not None else []
        elif self._format == "json":  # It would guess whether 01-02-2024 has the day first.
            given.append("dateformat = '%Y-%m-%d', timestampformat = '%Y-%m-%d %H:%M:%S'")
            given.append("sample_size = -1, field_appearance_threshold = 0")
            given.append(f"map_inference_threshold = {MAX_COLUMNS}")
        pattern = sql_text(glob.escape(str(self.path.absolute())))
        return f"read_{self._format}({pattern}, {', '.join(given)})"

    @cached_property
    def _source(self) -> str:
        cells = (f"nullif(trim(#{place + 1}::VARCHAR), '')" for place in range(len(self.names)))
        return f"{self._reading()} WHERE coalesce({', '.join(cells)}) IS NOT NULL"

    @cached_property
    def first_rows(self) -> list[tuple[Any, ...]]:
        """As text."""
        return self.query(f"SELECT COLUMNS(*)::VARCHAR FROM {self._reading()} LIMIT {_FIRST_ROWS}")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(plain_name(name), []).append(place)
        return places

    def has(self, name: str) -> bool:
        return plain_name(name) in self._places

    def place_of(self, name: str) -> int:
        """Letter case, spaces and underscores count only where they tell two columns apart."""
        alike = self._places.get(plain_name(name), [])
        found = alike if len(alike) == 1 else [p for p in alike if self.names[p] == name]
        if found:
            return found[0]
        self._refuse_uneven_lines()
        if not (advice := suggestion(name, self.names)).startswith("Did"):
            shown = ", ".join(repr(own[:40]) for own in self.names[:20])
            advice = f"Its header is read as {shown}{', …' * (len(self.names) > 20)}."
        if self._format == "csv":
            advice += (
                " If that is not the header, give the number of lines above it in data.skip_rows, "
                "or what separates the cells in data.delimiter. A row with more cells than the "
                "header has this effect too."
            )
        raise UserError(f"{self.path} has no column {name!r}.\n{advice}")

    def is_nested(self, place: int) -> bool:
        return bool(re.match(r"STRUCT|MAP|UNION|BLOB|.*\]$", self._types[place]))

    def text_in(self, place: int) -> str:
        """SQL for a column as text."""
        is_json = self._types[place] == "JSON"  # As where numbers and text are mixed.
        return f"(#{place + 1} ->> '$')" if is_json else f"(#{place + 1}::VARCHAR)"

    def number_in(self, place: int) -> str | None:
        """SQL for a column that the file itself declares as numbers, with NaN for a missing one."""
        is_numeric = _NUMERIC_TYPE.fullmatch(self._types[place])
        return f"coalesce(#{place + 1}::DOUBLE, 'nan'::DOUBLE)" if is_numeric else None

    def store(self, expressions: Sequence[str]) -> list[str]:
        """Reads the file into `cells`, in place of what was there. Returns the columns' names."""
        names = [f"c{number}" for number in range(len(expressions))]
        listed = ", ".join(f"{sql} AS {name}" for sql, name in zip(expressions, names, strict=True))
        statement = f"CREATE OR REPLACE TABLE cells AS SELECT {listed} FROM {self._source}"
        self.query(
            "PRAGMA disable_optimizer"
        )  # It gains nothing here, and is slow on a wide table.
        ((self.rows,),) = self.query(statement)
        self.query("PRAGMA enable_optimizer")
        if not self.rows:
            raise UserError(f"{self.path} has no rows below its header.")
        return names

    def fetch(self, expressions: Sequence[str]) -> list[np.ndarray]:
        """From `cells`. None of them may give NULL."""
        listed = ", ".join(f"{sql} AS e{number}" for number, sql in enumerate(expressions))
        return list(self._run(f"SELECT {listed} FROM cells", "fetchnumpy").values())

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return list(self._run(sql, "fetchall"))

    def _run(self, sql: str, method: str) -> Any:
        try:
            return getattr(self._connection.execute(sql), method)()
        except self._duckdb.Error as error:
            raise self._explained(str(error)) from error

    def _explained(self, message: str) -> UserError:
        lines = re.split(r"\n(?:Possible|The search|LINE 1)", message)[0].splitlines()
        cause = " ".join(line[:200] for line in lines[:3]).partition("Error: ")[2].rstrip(". ")
        advice = f"Check that it is a whole {str(self._format).upper()} file."
        if re.search("unicode|encod|utf-", cause, re.IGNORECASE):
            advice = "Save it as UTF-8, or try data.encoding=latin-1 or data.encoding=utf-16."
        elif "format specifier" in cause:
            advice = "Write data.date_format with strptime's codes, as in %d/%m/%Y."
        elif "Out of Memory" in message:
            advice = "Leave columns out with data.drop, or use a machine with more memory."
        elif self._format == "csv" and "GZIP" not in cause:
            advice = (
                "Give every line the same number of cells and the same line ending, and close "
                "every quote. data.delimiter and data.skip_rows say how the file is laid out."
            )
        return UserError(f"cannot read {self.path}: {cause}.\n{advice}")

    def _refuse_uneven_lines(self) -> None:
        """With one such line, DuckDB takes all for a single column. Told better, it names it."""
        delimiter = max(_DELIMITERS, key=self.names[0].count)
        count = self.names[0].count(delimiter) + 1
        if self._format == "csv" and len(self.names) == 1 < count and not self._dialect.delimiter:
            columns = ", ".join(f"c{number}: 'VARCHAR'" for number in range(count))
            options = f"auto_detect = false, delim = '{delimiter}', columns = {{{columns}}}"
            self.query(f"SELECT count(*) FROM {self._reading(options)}")

    def _check_file(self) -> None:
        path = self.path
        if not path.is_file():
            cause = "is no file" if path.exists() else "does not exist"
            raise UserError(f"{path} {cause}.\nName one CSV, TSV, Parquet or JSON Lines file.")
        if not self._format:
            raise UserError(
                f"{path} is not named as a table.\nSave it as .csv, .tsv, .parquet or .jsonl."
            )
        if not (size := path.stat().st_size):
            raise UserError(f"{path} is empty.")
        if size > MAX_FILE_BYTES:
            raise self._too_large(f"{MAX_FILE_BYTES // 2**30} GiB")
        if self._format == "csv":  # DuckDB would take minutes over a huge header.
            opener: Any = gzip.open if path.suffix == ".gz" else open
            with suppress(OSError, EOFError), opener(path, "rb") as file:
                line = file.readline(_MAX_LINE_BYTES).partition(b"\r")[0]
                if max(map(line.count, _DELIMITERS.encode())) >= MAX_COLUMNS:
                    raise self._too_large(f"{MAX_COLUMNS:,} columns")

    def _check_size(self) -> None:
        is_one_map = self.names == ["json"] and self._types[0].startswith("MAP")
        if len(self.names) > MAX_COLUMNS or is_one_map:
            raise self._too_large(f"{MAX_COLUMNS:,} columns")
        most = min(MAX_ROWS, MAX_CELLS // len(self.names))
        # A cell of plain text takes a byte at least, so a smaller file need not be counted.
        is_plain = self._format == "csv" and self.path.suffix != ".gz"
        if not is_plain or self.path.stat().st_size > most * len(self.names):
            rows = self._reading()
            rows = rows if self._format == "parquet" else f"(FROM {rows} LIMIT {most + 1})"
            if self.query(f"SELECT count(*) FROM {rows}")[0][0] > most:
                raise self._too_large(f"{most:,} rows of {len(self.names):,} columns")

    def _too_large(self, limit: str) -> UserError:
        return UserError(
            f"{self.path} has over {limit}, the most that anyrank reads into memory.\n"
            "Save a part of it, or write a Dataset and use data=custom."
        )


def plain_name(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())

"""The rows of a file of text, one at a time, each with the place that an error names."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...general_util.errors import UserError
from ..tables.files import Dialect, TableFile, is_table

MAX_LINE_CHARACTERS = 2**25
_ROWS_PER_FETCH = 1024


class BadRow(Exception):
    """What is wrong with a row, as the end of a sentence, and then the fix."""


class Row(NamedTuple):
    place: str
    """Such as "line 3 of chats.jsonl"."""
    cells: dict[str, Any]

    def error(self, problem: BadRow) -> UserError:
        return UserError(f"{self.place} {problem}")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_is_file(path: Path) -> None:
    if not path.is_file():
        cause = "is no file" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}.\nName one .txt, JSON Lines, CSV, TSV or Parquet file.")


def read_rows(path: Path, dialect: Dialect, columns: list[str]) -> Iterator[Row]:
    """A table's `columns` are found as data=table finds them. Each line of a .txt is a `text`."""
    check_is_file(path)
    suffix = suffix_of(path)
    if suffix == ".txt" and not columns:
        return (Row(place, {"text": line}) for place, line in _lines(path, dialect))
    if suffix in (".jsonl", ".ndjson") or (suffix == ".json" and not _is_array(path, dialect)):
        return (Row(place, _object(place, line)) for place, line in _lines(path, dialect))
    if not is_table(path):
        raise UserError(
            f"{path} is not named as a file of text.\nSave it as .txt, .jsonl, .csv, .tsv or "
            ".parquet. For token ids, use data=tokens."
        )
    return _StreamedTable(path, dialect).read(columns)


def _open(path: Path, dialect: Dialect) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = "utf-8-sig" if dialect.encoding in (None, "utf-8") else dialect.encoding
    return opener(path, "rt", encoding=encoding, errors="surrogateescape")


def _is_array(path: Path, dialect: Dialect) -> bool:
    try:
        with _open(path, dialect) as file:
            return bool(file.read(1024).lstrip().startswith("["))
    except (OSError, EOFError, UnicodeError, zlib.error):
        return False  # Reading its lines says why.


def _lines(path: Path, dialect: Dialect) -> Iterator[tuple[str, str]]:
    """Those that are not blank."""
    try:
        with _open(path, dialect) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                place = f"line {number} of {path}"
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{place} has over {MAX_LINE_CHARACTERS:,} characters.\n"
                        "Give each sample a line of its own."
                    )
                if "\0" in line or not is_unicode(line):
                    raise UserError(
                        f"{place} is no {dialect.encoding or 'UTF-8'} text.\nAdd "
                        "data.encoding=latin-1 or data.encoding=utf-16, or save the file as UTF-8."
                    )
                if number > (dialect.skip_rows or 0) and line.strip():
                    yield place, line.removesuffix("\n")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(
            f"cannot read {path}: {error}.\nCheck that it is whole, and check data.encoding."
        ) from error


def is_unicode(text: str) -> bool:
    """False for undecoded bytes, and for half of a JSON escape such as an emoji's."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _object(place: str, line: str) -> dict[str, Any]:
    advice = "Write one JSON object on each line."
    try:
        cells = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{place} is no valid JSON: {error.msg.removesuffix(' at')} at character "
            f"{error.pos + 1}.\n{advice}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is nested too deeply, or has a huge number.\n{advice}") from error
    if not isinstance(cells, dict):
        raise UserError(f"{place} is no JSON object.\n{advice}")
    if "\\ud" in line.lower() and not is_unicode(json.dumps(cells, ensure_ascii=False)):
        raise UserError(f"{place} has half of a character's \\u escapes.\nComplete or remove it.")
    return cells


class _StreamedTable(TableFile):
    def read(self, columns: list[str]) -> Iterator[Row]:
        with self:
            names = list(self.names)
            for column in filter(self.has, columns):
                names[self.place_of(column)] = column
            try:
                result, number = self._connection.execute(f"FROM {self._reading()}"), 0
                while rows := result.fetchmany(_ROWS_PER_FETCH):
                    for values in rows:
                        number += 1
                        if any(value is not None for value in values):
                            cells = dict(zip(names, values, strict=True))
                            yield Row(f"row {number} of {self.path}", cells)
            except self._duckdb.Error as error:
                raise self._explained(str(error)) from error

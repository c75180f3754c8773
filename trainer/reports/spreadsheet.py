"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...general_util.logger import printable
from ..runs.outputs import writing

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")


def write_csv(rows: Iterable[Iterable[Any]], path: Path, *, is_named: bool = False) -> None:
    """Line breaks and other control characters are spelt out."""
    with (
        writing(path, is_named=is_named) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        texts = (("" if cell is None else printable(str(cell)) for cell in row) for row in rows)
        csv.writer(file).writerows(map(inert_cell, row) for row in texts)


def inert_cell(text: str) -> str:
    """A cell that no spreadsheet takes for a formula. Negative numbers stay numbers."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text

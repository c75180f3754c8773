"""CSV files, and the comparison as one: a row per group."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from ...general_util.terminal import printable
from ..runs.outputs import writing
from .comparison import Comparison

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")


def table_of(comparison: Comparison) -> list[list[object]]:
    scores = [f"{metric} {part}" for metric in comparison.metrics for part in ("mean", "std")]
    table: list[list[object]] = [
        ["rank", *comparison.keys, "n", *scores, "seeds", "remarks", "runs", "details"]
    ]
    for row in comparison.rows:
        group = row.group
        cells: list[object] = [row.rank, *map(group.settings.get, comparison.keys)]
        cells.append(len(group.finished))
        for score in map(group.scores.get, comparison.metrics):
            cells += [score.mean, score.deviation] if score else [None, None]
        seeds = " ".join(run.seed for run in group.finished)
        details = (f"{run.name}: {run.status} ({run.detail})" for run in group.runs if run.detail)
        names = (run.name for run in group.runs)
        table.append([*cells, seeds, row.remarks, " | ".join(names), " | ".join(details)])
    return table


def write_csv(
    rows: Iterable[Iterable[object]],
    path: Path,
    *,
    is_named: bool = False,
    as_written: bool = False,
) -> None:
    """Unless `as_written`, line breaks and other control characters are spelt out."""
    spelt = str if as_written else printable
    with (
        writing(path, is_named=is_named) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        texts = (("" if cell is None else spelt(str(cell)) for cell in row) for row in rows)
        csv.writer(file).writerows(map(_inert_cell, row) for row in texts)


def _inert_cell(text: str) -> str:
    """A cell that no spreadsheet takes for a formula. Negative numbers stay numbers."""
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    return text

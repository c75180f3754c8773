"""The comparison as CSV: one row per group."""

import csv
import io
import re

from .comparison import Comparison
from .terminal import printable

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")


def render_csv(comparison: Comparison) -> str:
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
    text = io.StringIO()
    csv.writer(text).writerows([inert_cell(cell) for cell in cells] for cells in table)
    return text.getvalue()


def inert_cell(cell: object) -> str:
    """A cell that no spreadsheet takes for a formula. Negative numbers stay numbers."""
    text = "" if cell is None else printable(str(cell))
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    return text

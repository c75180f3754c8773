"""Tables for a terminal, in Markdown, in LaTeX and as CSV files. Add a format here."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from ...general_util import printable, table_lines
from ...general_util.logger import MISSING
from ..runs.outputs import writing
from .comparison import Comparison, Group, number_style

Columns = list[list[str]]
"""Each column's heading, then a cell for each group."""
_MAX_CELL = 40
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~^$]")
# Braces keep [ and * from being read as part of the \\ that ends the row before.
_LATEX = {
    **{char: f"\\{char}" for char in "_%&#${}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "--": "{-}{-}",  # TeX would join them into a dash.
    MISSING: "--",
}


def table_columns(comparison: Comparison, baseline: Group | None = None) -> Columns:
    groups = comparison.groups
    columns = [["#", *(str(group.rank or MISSING) for group in groups)]]
    columns += [[key, *(g.settings.get(key, MISSING) for g in groups)] for key in comparison.keys]
    columns.append(["n", *(str(len(group.finished)) for group in groups)])
    for metric in comparison.main_metrics:
        columns.append([metric, *(group.score_text(metric) for group in groups)])
        if baseline:
            columns.append([f"Δ {metric}", *(_difference(g, baseline, metric) for g in groups)])
    if any(remarks := [group.remarks for group in groups]):
        columns.append(["remarks", *remarks])
    return columns


def _difference(group: Group, baseline: Group, metric: str) -> str:
    if group is baseline:
        return "baseline"
    if metric not in group.scores or metric not in baseline.scores:
        return MISSING
    difference = group.scores[metric].mean - baseline.scores[metric].mean
    return format(difference, f"+{number_style(baseline.scores[metric].mean)}")


def terminal_lines(columns: Columns) -> list[str]:
    return table_lines([_shortened(column) for column in columns[:-1]] + columns[-1:])


def _shortened(column: list[str]) -> list[str]:
    """The ends of long values are kept, unless that would make different ones look alike."""
    short = [cell if len(cell) <= _MAX_CELL else "…" + cell[1 - _MAX_CELL :] for cell in column]
    return short if len(set(short)) == len(set(column)) else column


def markdown_lines(columns: Columns) -> list[str]:
    heading, *rows = (
        [_MARKDOWN.sub(r"\\\g<0>", printable(cell)) for cell in row]
        for row in zip(*columns, strict=True)
    )
    return [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(columns), *rows)]


def latex_lines(columns: Columns) -> list[str]:
    """A tabular that needs no package."""
    heading, *rows = (
        " & ".join(map(_as_latex, row)) + r" \\" for row in zip(*columns, strict=True)
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(columns)}}}"
    return [begin, r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}"]


def _as_latex(text: str) -> str:
    return re.sub("--|.", lambda found: _LATEX.get(found[0], found[0]), printable(text))


def write_csv(rows: Iterable[Iterable[object]], path: Path, *, is_named: bool = False) -> None:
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

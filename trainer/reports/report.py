"""`anyrank report`, and the table that ends a sweep."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.terminal import MISSING, printable, table_lines
from ..runs.outputs import check_folder, writing
from ..runs.pinning import some_of
from ..runs.run_folder import RECORD
from .comparison import Comparison, compare
from .page import render_page
from .runs import find_runs, read_entries
from .spreadsheet import table_of, write_csv

# The comparison as plain text.


_MAX_METRICS = 4
_MAX_VALUE_LENGTH = 40


def render_text(comparison: Comparison) -> str:
    lines = [comparison.headline]
    if comparison.rows:
        lines += ["", *_table(comparison), "", comparison.basis, *comparison.cautions]
    if extra := comparison.metrics[_MAX_METRICS:]:
        lines.append(f"`anyrank report` also writes to its files: {', '.join(extra)}.")
    if comparison.unfinished:
        lines += ["", "Left out of the means:"]
        lines += [
            f"  {entry.name}: {entry.status}{f' ({entry.detail})' if entry.detail else ''}"
            for entry in comparison.unfinished
        ]
    return "\n".join(map(printable, lines))


def _table(comparison: Comparison) -> list[str]:
    rows = comparison.rows
    columns = [["#", *(str(row.rank or MISSING) for row in rows)]]
    for key in comparison.keys:
        columns.append([key, *_shortened([row.group.settings.get(key, MISSING) for row in rows])])
    columns.append(["n", *(str(len(row.group.finished)) for row in rows)])
    for metric in comparison.metrics[:_MAX_METRICS]:
        columns.append([metric, *(row.score_text(metric) for row in rows)])
    if any(row.remarks for row in rows):
        columns.append(["remarks", *(row.remarks for row in rows)])
    return table_lines(columns)


def _shortened(values: list[str]) -> list[str]:
    """Keep the ends of long values, unless that would make different ones look alike."""
    short = [v if len(v) <= _MAX_VALUE_LENGTH else "…" + v[1 - _MAX_VALUE_LENGTH :] for v in values]
    return short if len(set(short)) == len(set(values)) else values


def report(
    folders: Sequence[Path], output: Path | None, at: str = "last", over: Sequence[str] = ()
) -> str:
    """Write report.html and report.csv on the runs in `folders`. Returns the text to print.

    `at` is the evaluation that scores a run: "last" or "best". `over` are config keys to average
    over, as over seeds.
    """
    if at not in ("last", "best"):
        raise UserError(f"--at {printable(at)} is no choice.\nUse --at last or --at best.")
    found = find_runs(folders)
    if not found:
        raise UserError(
            f"found no runs in {printable(', '.join(map(str, folders)))}.\n"
            f"Name a run's folder (it holds a {RECORD}), or one above it."
        )
    if output is None:
        is_sweep = len(folders) == 1 and not os.path.lexists(folders[0] / RECORD)
        output = folders[0] if is_sweep else Path.cwd()
    check_folder(output, "report.html", "report.csv")

    comparison = compare(read_entries(found, at), at, [over] if isinstance(over, str) else over)
    title = some_of([os.path.basename(os.path.abspath(folder)) for folder in folders], 3)
    page, sheet = output / "report.html", output / "report.csv"
    html = render_page(comparison, title)
    with writing(page) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
    write_csv(table_of(comparison), sheet)
    written = "\n".join(printable(f"Wrote {path}") for path in (page, sheet))
    return f"{render_text(comparison)}\n\n{written}"


def sweep_table(run_folders: Sequence[Path]) -> str:
    """The terminal table for exactly these folders. Writes nothing."""
    return render_text(compare(read_entries(run_folders))) if run_folders else "No runs."

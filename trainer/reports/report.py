"""`anyrank report`, and the table that ends a sweep."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...general_util.errors import UserError
from ..storage.inputs import some_of
from ..storage.outputs import check_folder, writing
from ..storage.run_folder import RECORD
from .comparison import compare
from .finding import find_runs
from .page import render_page
from .runs import read_entries
from .spreadsheet import table_of, write_csv
from .terminal import render_text
from .text import printable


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

"""`anyrank report`, and the table that ends a sweep."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...general_util.errors import UserError
from ...general_util.terminal import MISSING, printable, table_lines
from ..runs.outputs import check_folder, writing
from ..runs.pinning import some_of
from ..runs.run_folder import RECORD
from .comparison import Comparison
from .page import render_page
from .runs import find_runs
from .spreadsheet import write_csv
from .summary import summarize_all

_MAX_METRICS = 4
_MAX_VALUE_LENGTH = 40


def report(
    folders: Sequence[Path], output: Path | None, at: str = "last", over: Sequence[str] = ()
) -> str:
    """Write report.html and report.csv on the runs in `folders`. Returns the text to print.

    `at` is the evaluation that scores a run: "last" or "best". `over` are config keys to average
    over, as over seeds.
    """
    if at not in ("last", "best"):
        raise UserError(f"--at {printable(at)} is no choice.\nUse --at last or --at best.")
    if not (found := find_runs(folders)):
        raise UserError(
            f"found no runs in {printable(', '.join(map(str, folders)))}.\n"
            f"Name a run's folder (it holds a {RECORD}), or one above it."
        )
    if output is None:
        is_sweep = len(folders) == 1 and not os.path.lexists(folders[0] / RECORD)
        output = folders[0] if is_sweep else Path.cwd()
    page, sheet = output / "report.html", output / "report.csv"
    check_folder(output, page.name, sheet.name)

    comparison = Comparison(summarize_all(found, at), at, [over] if isinstance(over, str) else over)
    title = some_of([os.path.basename(os.path.abspath(folder)) for folder in folders], 3)
    html = render_page(comparison, title)
    with writing(page) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
    write_csv(_csv_rows(comparison), sheet)
    return "\n".join(map(printable, [*_lines(comparison), "", f"Wrote {page}", f"Wrote {sheet}"]))


def sweep_table(run_folders: Sequence[Path]) -> str:
    """The terminal table for exactly these folders. Writes nothing."""
    if not run_folders:
        return "No runs."
    return "\n".join(map(printable, _lines(Comparison(summarize_all(run_folders)))))


def _lines(comparison: Comparison) -> list[str]:
    lines = [comparison.headline]
    if comparison.groups:
        lines += ["", *_table(comparison), "", comparison.basis, *comparison.cautions]
    if extra := comparison.metrics[_MAX_METRICS:]:
        lines.append(f"`anyrank report` also writes to its files: {', '.join(extra)}.")
    if comparison.unfinished:
        lines += ["", "Left out of the means:"]
    for run in comparison.unfinished:
        lines.append(f"  {run.name}: {run.status}{f' ({run.detail})' if run.detail else ''}")
    return lines


def _table(comparison: Comparison) -> list[str]:
    groups = comparison.groups
    columns = [["#", *(str(group.rank or MISSING) for group in groups)]]
    for key in comparison.keys:
        columns.append([key, *_shortened([group.settings.get(key, MISSING) for group in groups])])
    columns.append(["n", *(str(len(group.finished)) for group in groups)])
    for metric in comparison.metrics[:_MAX_METRICS]:
        columns.append([metric, *(group.score_text(metric) for group in groups)])
    if any(remarks := [group.remarks for group in groups]):
        columns.append(["remarks", *remarks])
    return table_lines(columns)


def _shortened(values: list[str]) -> list[str]:
    """Keep the ends of long values, unless that would make different ones look alike."""
    short = [v if len(v) <= _MAX_VALUE_LENGTH else "…" + v[1 - _MAX_VALUE_LENGTH :] for v in values]
    return short if len(set(short)) == len(set(values)) else values


def _csv_rows(comparison: Comparison) -> Iterator[Sequence[object]]:
    scores = [f"{metric} {part}" for metric in comparison.metrics for part in ("mean", "std")]
    yield ["rank", *comparison.keys, "n", *scores, "seeds", "remarks", "runs", "details"]
    for group in comparison.groups:
        settings = map(group.settings.get, comparison.keys)
        cells: list[object] = [group.rank, *settings, len(group.finished)]
        for score in map(group.scores.get, comparison.metrics):
            cells += [score.mean, score.deviation] if score else [None, None]
        seeds = " ".join(run.seed for run in group.finished)
        details = (f"{run.name}: {run.status} ({run.detail})" for run in group.runs if run.detail)
        names = (run.name for run in group.runs)
        yield [*cells, seeds, group.remarks, " | ".join(names), " | ".join(details)]

"""What a run or a sweep shows of itself in Jupyter. All text is escaped, and no script is used."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from ...general_util.logger import MISSING, printable
from ..runs.stored_run import StoredRun
from .comparison import Comparison
from .history import read_curves, thinned
from .tables import table_columns

_MAX_ROWS, _MAX_CURVES = 30, 10


def of_run(run: StoredRun) -> str:
    values = [MISSING if value is None else f"{value:.6g}" for value in run.metrics.values()]
    table = _table([["metric", *run.metrics], ["value", *values]])
    picture = _picture({"run": run.path}, run.stored.optimized_metric)
    return _page([f"{run.path}: {run.status} at step {run.stored.step:,}"], table + picture)


def of_sweep(folder: Path, comparison: Comparison) -> str:
    """The curves are those of each row's first run."""
    firsts = {f"#{group.rank}": group.finished[0].path for group in comparison.groups if group.rank}
    notes = [f"{folder}: {comparison.headline}", comparison.basis, *comparison.cautions]
    return _page(notes, _table(table_columns(comparison)) + _picture(firsts, comparison.ranked_on))


def _page(notes: Sequence[str], content: str) -> str:
    text = "<br>".join(escape(printable(note)) for note in notes)
    # The classes keep MathJax from reading a pair of $ as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{text}</p>{content}</div>'


def _table(columns: list[list[str]]) -> str:
    """Each column begins with its heading."""
    heading, *rows = zip(*columns, strict=True)
    body = "".join(_row("td", row) for row in rows[:_MAX_ROWS])
    return f"<table>{_row('th', heading)}{body}</table>{'<p>…</p>' * (len(rows) > _MAX_ROWS)}"


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(printable(cell))}</{tag}>' for cell in cells)}</tr>"


def _picture(folders: Mapping[str, Path], metric: str | None) -> str:
    names = ["train/loss", *([metric] if metric else [])]
    curves = {label: read_curves(folders[label]) for label in list(folders)[:_MAX_CURVES]}
    figure = Figure(figsize=(3.8 * len(names), 2.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.set_title(name, parse_math=False, usetex=False)
        axes.set_xlabel("step")
        for label, found in curves.items():
            points = thinned(found.get(name, []), 200)
            axes.plot([x for x, _ in points], [y for _, y in points], ".-", ms=3, label=label)
    if len(curves) > 1:
        axes.legend(fontsize="small")
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="curves" src="data:image/png;base64,{encoded}">'

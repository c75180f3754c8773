"""What a run or a sweep shows of itself in Jupyter. All text is escaped, and no script is used."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from ...general_util.logger import printable
from .history import read_curves, thinned

_MAX_ROWS, _MAX_CURVES = 30, 10


def as_html(
    notes: Sequence[str], columns: list[list[str]], folders: Mapping[str, Path], metric: str | None
) -> str:
    """Each column begins with its heading. The runs in `folders` get a curve, with their label."""
    heading, *rows = zip(*columns, strict=True)
    table = _row("th", heading) + "".join(_row("td", row) for row in rows[:_MAX_ROWS])
    notes = [*notes, *([f"The first {_MAX_ROWS} rows:"] if rows[_MAX_ROWS:] else [])]
    text = "<br>".join(escape(printable(note)) for note in notes)
    # The classes keep MathJax from reading a pair of $ as a formula.
    start = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<p>{text}</p><table>{table}</table>{_picture(folders, metric)}</div>"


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

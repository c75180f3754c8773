"""What a run or a sweep shows of itself in Jupyter. All text is escaped, and no script is used."""

import base64
from pathlib import Path

import jinja2

from ...general_util import printable
from ...general_util.logger import MISSING
from ..runs import StoredRun
from .comparison import Comparison
from .history import read_curves
from .plots import Panels, draw_panels, panels_of
from .tables import Columns, table_columns

_MAX_CURVES = 10
# The classes keep MathJax from reading a pair of $ as a formula.
_PAGE = jinja2.Template(
    """<div class="tex2jax_ignore mathjax_ignore">
<p>{% for note in notes %}{{ note }}<br>{% endfor %}</p>
<table><tr>{% for cell in rows[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows[1:31] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table>{% if rows[31:] %}<p>…</p>{% endif %}
<img alt="curves" src="data:image/png;base64,{{ picture }}"></div>""",
    autoescape=True,
)


def of_run(run: StoredRun) -> str:
    values = [MISSING if value is None else f"{value:.6g}" for value in run.metrics.values()]
    columns = [["metric", *run.metrics], ["value", *values]]
    note = f"{run.path}: {run.status} at step {run.stored.step:,}"
    return _page([note], columns, panels_of(read_curves(run.path)))


def of_sweep(folder: Path, comparison: Comparison) -> str:
    """The curves are those of each row's first run."""
    ranked = [group for group in comparison.groups[:_MAX_CURVES] if group.rank]
    curves = {f"#{group.rank}": read_curves(group.finished[0].path) for group in ranked}
    panels = {
        name: {label: found[name] for label, found in curves.items() if name in found}
        for name in filter(None, ["train/loss", comparison.ranked_on])
    }
    notes = [f"{folder}: {comparison.headline}", comparison.basis, *comparison.cautions]
    return _page(notes, table_columns(comparison), panels)


def _page(notes: list[str], columns: Columns, panels: Panels) -> str:
    rows = list(zip(*([printable(cell) for cell in column] for column in columns), strict=True))
    picture = base64.b64encode(draw_panels(panels)).decode()
    return _PAGE.render(notes=map(printable, notes), rows=rows, picture=picture)

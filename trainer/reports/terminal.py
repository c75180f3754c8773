"""The comparison as plain text."""

from .comparison import Comparison
from .text import MISSING, printable, table_lines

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

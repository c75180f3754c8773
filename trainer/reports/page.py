"""The comparison as one HTML file that needs no network."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from itertools import zip_longest
from string import Template
from typing import Any

from ..run_folder import METRICS, read_history
from .comparison import MISSING, Comparison, Row, number_style
from .curves import curves_of, thinned
from .runs import Entry

# Parsing histories is most of a large report's time, and their points most of its size.
_HISTORY_BUDGET_BYTES = 48 * 2**20
_POINTS_A_METRIC = 30_000
_PALETTE = "3b76d9 e8772e 2a9d68 d6455d 8e63ce 17a2b8 c59a12 d163b0 7f9a2c 96705b"


def render_page(comparison: Comparison, title: str) -> str:
    runs, left_out = _run_curves(comparison.rows)
    data = {
        "rankedOn": comparison.ranked_on,
        "groups": [
            {"label": _label(row, comparison.keys), "colour": _colour(index)}
            for index, row in enumerate(comparison.rows)
        ],
        "runs": runs,
    }
    script = _asset("charts.js") + _asset("page.js")
    curves_note = f"Curves left out: {left_out:,} runs. Report on fewer folders to see them."
    return Template(_asset("page.html")).substitute(
        title=escape(title),
        headline=escape(comparison.headline),
        basis=escape(comparison.basis),
        cautions="".join(f'<p class="caution">{escape(text)}</p>' for text in comparison.cautions),
        groups=_groups_table(comparison),
        curves_note=curves_note if left_out else "",
        unfinished=_unfinished_section(comparison.unfinished),
        runs=_runs_table(comparison),
        settings=_settings_section(comparison.rows),
        style=_asset("page.css"),
        # Without "<", no text can end the script element or open a comment in it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _colour(index: int) -> str:
    palette = _PALETTE.split()
    # Steps of the golden angle keep neighbours in the ranking far apart in hue.
    return f"#{palette[index]}" if index < len(palette) else f"hsl({index * 137.5 % 360} 50% 55%)"


def _label(row: Row, keys: list[str]) -> str:
    settings = row.group.settings
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def _run_curves(rows: list[Row]) -> tuple[list[dict[str, Any]], int]:
    """The curves that fit the budget, and how many runs' do not.

    Every group gets one run, best group first, before any gets a second.
    """
    by_group = ([(index, run) for run in row.group.runs] for index, row in enumerate(rows))
    queue = [item for turn in zip_longest(*by_group) for item in turn if item]
    limit = max(30, min(300, _POINTS_A_METRIC // max(1, len(queue))))
    runs: list[dict[str, Any]] = []
    spent = left_out = 0
    for index, run in queue:
        if spent > _HISTORY_BUDGET_BYTES:
            left_out += 1
            continue
        try:
            spent += os.path.getsize(run.path / METRICS)
            history = read_history(run.path)
        except (OSError, RecursionError):
            continue  # The run's scores are in run.json, and still stand.
        curves = {
            name: [(step, float(f"{value:.5g}")) for step, value in thinned(curve, limit)]
            for name, curve in curves_of(history).items()
        }
        runs.append({"group": index, "seed": run.seed, "status": run.status, "curves": curves})
    return runs, left_out


def _cell(text: str, kind: str = "", value: float | None = None) -> str:
    attributes = f' class="{kind}"' if kind else ""
    if value is not None and math.isfinite(value):
        attributes += f' data-value="{value!r}"'
    return f"<td{attributes}>{escape(text)}</td>"


def _table(name: str, headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f'<th scope="col"><button>{escape(text)}</button></th>' for text in headings)
    body = "\n".join(rows)
    return (
        f'<div class="scroll"><table id="{name}"><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{body}</tbody></table></div>"
    )


def _groups_table(comparison: Comparison) -> str:
    remarks = ["remarks"] if any(row.remarks for row in comparison.rows) else []
    lines = []
    for index, row in enumerate(comparison.rows):
        group = row.group
        label = escape(f"Highlight {_label(row, comparison.keys)}")
        cells = [
            f'<td class="rank"><input type="checkbox" aria-label="{label}" '
            f'style="--colour:{_colour(index)}">{row.rank or MISSING}</td>',
            *(_cell(group.settings.get(key, MISSING), "setting") for key in comparison.keys),
            _cell(str(len(group.finished))),
        ]
        for metric in comparison.metrics:
            score = group.scores.get(metric)
            kind = "score ranked" if metric == comparison.ranked_on else "score"
            cells.append(_cell(row.score_text(metric), kind, score.mean if score else None))
        cells += [_cell(row.remarks, "remarks") for _ in remarks]
        lines.append(f'<tr data-group="{index}">{"".join(cells)}</tr>')
    return _table("groups", ["rank", *comparison.keys, "n", *comparison.metrics, *remarks], lines)


def _status_cell(entry: Entry) -> str:
    return f'<td><span class="status" data-status="{entry.status}">{entry.status}</span></td>'


def _unfinished_section(entries: list[Entry]) -> str:
    if not entries:
        return ""
    lines = (
        f"<tr>{_cell(entry.name, 'setting')}{_status_cell(entry)}{_cell(entry.detail)}</tr>"
        for entry in entries
    )
    table = _table("unfinished", ["folder", "status", "detail"], lines)
    return f"<section><h2>Left out of the means</h2>{table}</section>"


def _runs_table(comparison: Comparison) -> str:
    lines = []
    for index, row in enumerate(comparison.rows):
        for run in row.group.runs:
            cells = [_cell(str(row.rank or MISSING)), _cell(run.name, "setting"), _cell(run.seed)]
            cells.append(_status_cell(run))
            for value in map(run.metrics.get, comparison.metrics):
                text = MISSING if value is None else format(value, number_style(value))
                cells.append(_cell(text, "score", value))
            lines.append(f'<tr data-group="{index}">{"".join(cells)}{_cell(run.detail)}</tr>')
    headings = ["rank", "folder", "seed", "status", *comparison.metrics, "detail"]
    return _table("runs", headings, lines)


def _shared_settings(rows: list[Row]) -> set[tuple[str, str]]:
    settings = [set(row.group.settings.items()) for row in rows]
    return set.intersection(*settings) if settings else set()


def _settings_list(settings: set[tuple[str, str]]) -> str:
    items = (f"<li>{escape(key)}=<b>{escape(value)}</b></li>" for key, value in sorted(settings))
    return f'<ul class="settings">{"".join(items)}</ul>'


def _settings_section(rows: list[Row]) -> str:
    """Every setting, those that the table leaves out too."""
    shared = _shared_settings(rows)
    parts = [f"<h3>Every group</h3>{_settings_list(shared)}"]
    for row in rows:
        if own := set(row.group.settings.items()) - shared:
            heading = f"Rank {row.rank}" if row.rank else "Not ranked"
            parts.append(f"<h3>{heading}</h3>{_settings_list(own)}")
    return "\n".join(parts)

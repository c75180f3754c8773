"""The comparison as one HTML file that needs no network."""

import base64
import hashlib
import math
from collections.abc import Sequence
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import jinja2

from .comparison import MISSING, Comparison, Row, number_style
from .curves import RUN_BUDGET_BYTES, read_curves, thinned
from .groups import FORKED_FROM, fold_of
from .history import history_bytes
from .pictures import latest_pictures

# Parsing histories is most of a large report's time, and their points most of its size.
_HISTORY_BUDGET_BYTES = 48 * 2**20
_POINTS_PER_METRIC = 30_000
_PALETTE = "3b76d9 e8772e 2a9d68 d6455d 8e63ce 17a2b8 c59a12 d163b0 7f9a2c 96705b"


def render_page(comparison: Comparison, title: str) -> str:
    runs, left_out = _run_curves(comparison.rows, comparison.over)
    pictures, pictures_left_out = latest_pictures(_in_turns(comparison.rows))
    data = {
        "rankedOn": comparison.ranked_on,
        "groups": [
            {"label": _label(row, comparison.keys), "colour": _colour(index)}
            for index, row in enumerate(comparison.rows)
        ],
        "runs": runs,
    }
    script = _asset("charts.js") + _asset("page.js")
    settings = [set(row.group.settings.items()) for row in comparison.rows]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(MISSING=MISSING, isfinite=math.isfinite, number_style=number_style)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset("page.html")).render(
        title=title,
        comparison=comparison,
        data=data,
        left_out=left_out,
        pictures=pictures,
        pictures_left_out=pictures_left_out,
        shared=set.intersection(*settings) if settings else set(),
        style=_asset("page.css"),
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
    return ", ".join(
        f"{key}={settings[key]}" for key in keys if key in settings and key != FORKED_FROM
    )


def _in_turns(rows: list[Row]) -> list[tuple[int, Any]]:
    """Every group gets one run, best group first, before any gets a second."""
    by_group = ([(index, run) for run in row.group.runs] for index, row in enumerate(rows))
    return [item for turn in zip_longest(*by_group) for item in turn if item]


def _run_curves(rows: list[Row], over: Sequence[str]) -> tuple[list[dict[str, Any]], int]:
    """The curves that fit the budget, and how many runs' do not."""
    queue = _in_turns(rows)
    limit = max(30, min(300, _POINTS_PER_METRIC // max(1, len(queue))))
    runs: list[dict[str, Any]] = []
    spent = left_out = 0
    for index, run in queue:
        if spent > _HISTORY_BUDGET_BYTES:
            left_out += 1
            continue
        try:
            size = history_bytes(run.path)
            spent += min(size, RUN_BUDGET_BYTES)
            curves = {
                name: [(step, float(f"{value:.5g}")) for step, value in thinned(curve, limit)]
                for name, curve in read_curves(run.path).items()
            }
        except Exception:
            continue  # The run's scores are in run.json, and still stand.
        fold = zip(over, fold_of(run, over), strict=True)
        runs.append(
            {
                "group": index,
                "seed": run.seed,
                "fold": [f"{key}={value}" for key, value in fold],
                "status": run.status,
                "fork": run.parent and {"parent": run.parent.path.name, "step": run.parent.step},
                "sampled": size > RUN_BUDGET_BYTES,
                "curves": curves,
            }
        )
    return runs, left_out

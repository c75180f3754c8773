"""The comparison as one HTML file that needs no network."""

import base64
import hashlib
import io
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from ...general_util.terminal import MISSING
from ..runs.metrics import pictures_in
from .comparison import Comparison, Row, number_style
from .groups import FORKED_FROM, fold_of
from .history import RUN_BUDGET_BYTES, history_bytes, read_curves, thinned

# Each run's latest pictures, small enough to go into the page.


_BUDGET_BYTES, _BUDGET_PIXELS = 8 * 2**20, 2**28
_MAX_PER_RUN, _MAX_SIDE, _MAX_PIXELS = 8, 512, 2**26


def latest_pictures(runs: Iterable[tuple[int, Any]]) -> tuple[list[dict[str, Any]], int]:
    """Those that fit the budget, each with its run's group, and how many are left out."""
    shown: list[dict[str, Any]] = []
    total = spent_bytes = spent_pixels = 0
    for group, run in runs:
        latest = {picture.name: picture for picture in pictures_in(run.path)}
        total += len(latest)
        for name in sorted(latest)[:_MAX_PER_RUN]:
            if spent_bytes > _BUDGET_BYTES or spent_pixels > _BUDGET_PIXELS:
                break
            with suppress(Exception):  # A damaged file counts as left out.
                data, pixels = _thumbnail(latest[name].path_in(run.path))
                spent_bytes, spent_pixels = spent_bytes + len(data), spent_pixels + pixels
                shown.append(
                    {"group": group, "run": run.name, "data": data, **latest[name]._asdict()}
                )
    return shown, total - len(shown)


def _thumbnail(path: Path) -> tuple[str, int]:
    """In base64, and the file's pixels. Encoding it anew leaves all else in the file out."""
    with Image.open(path, formats=["PNG"]) as file:
        if (pixels := file.width * file.height) > _MAX_PIXELS:
            raise ValueError("too large")
        file.thumbnail((_MAX_SIDE, _MAX_SIDE))
        file.save(encoded := io.BytesIO(), "png")
    return base64.b64encode(encoded.getvalue()).decode(), pixels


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

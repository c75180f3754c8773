"""The comparison as one HTML file that needs no network."""

import base64
import hashlib
import io
import math
from contextlib import suppress
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import jinja2
from PIL import Image

from ...general_util.terminal import MISSING
from ..runs.metrics import pictures_in
from .comparison import Comparison
from .groups import FORKED_FROM, Group, number_style
from .history import RUN_BUDGET_BYTES, history_bytes, read_curves, thinned
from .summary import RunSummary

# Parsing histories is most of a large report's time, and their points most of its size.
_HISTORY_BUDGET_BYTES = 48 * 2**20
_POINTS_PER_METRIC = 30_000
_PICTURE_BUDGET_BYTES, _PICTURE_BUDGET_PIXELS = 8 * 2**20, 2**28
_MAX_PICTURES_PER_RUN, _MAX_SIDE, _MAX_PIXELS = 8, 512, 2**26
_PALETTE = "3b76d9 e8772e 2a9d68 d6455d 8e63ce 17a2b8 c59a12 d163b0 7f9a2c 96705b"


def render_page(comparison: Comparison, title: str) -> str:
    groups = comparison.groups
    # For the budgets, every group gets one run, best group first, before any gets a second.
    by_group = ([(index, run) for run in group.runs] for index, group in enumerate(groups))
    runs = [item for turn in zip_longest(*by_group) for item in turn if item]
    curves, left_out = _curves(runs)
    pictures, pictures_left_out = _latest_pictures(runs)
    legend = [_legend_entry(index, group, comparison.keys) for index, group in enumerate(groups)]
    script = _asset("charts.js") + _asset("page.js")
    settings = [set(group.settings.items()) for group in groups]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(MISSING=MISSING, isfinite=math.isfinite, number_style=number_style)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset("page.html")).render(
        title=title,
        comparison=comparison,
        data={"rankedOn": comparison.ranked_on, "groups": legend, "runs": curves},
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


def _legend_entry(index: int, group: Group, keys: list[str]) -> dict[str, str]:
    shown = [key for key in keys if key in group.settings and key != FORKED_FROM]
    palette = _PALETTE.split()
    # Steps of the golden angle keep neighbours in the ranking far apart in hue.
    colour = f"#{palette[index]}" if index < len(palette) else f"hsl({index * 137.5 % 360} 50% 55%)"
    return {"label": ", ".join(f"{key}={group.settings[key]}" for key in shown), "colour": colour}


def _curves(runs: list[tuple[int, RunSummary]]) -> tuple[list[dict[str, Any]], int]:
    """Those that fit the budget, and how many runs' do not."""
    limit = max(30, min(300, _POINTS_PER_METRIC // max(1, len(runs))))
    shown: list[dict[str, Any]] = []
    spent = 0
    for done, (group, run) in enumerate(runs):
        if spent > _HISTORY_BUDGET_BYTES:
            return shown, len(runs) - done
        with suppress(Exception):  # The run's scores are in run.json, and still stand.
            spent += min(size := history_bytes(run.path), RUN_BUDGET_BYTES)
            curves = {
                name: [(step, float(f"{value:.5g}")) for step, value in thinned(curve, limit)]
                for name, curve in read_curves(run.path).items()
            }
            entry = {
                "group": group,
                "seed": run.seed,
                "fold": [f"{key}={value}" for key, value in run.fold.items()],
                "status": run.status,
                "fork": run.parent and {"parent": run.parent.path.name, "step": run.parent.step},
                "sampled": size > RUN_BUDGET_BYTES,
                "curves": curves,
            }
            shown.append(entry)
    return shown, 0


def _latest_pictures(runs: list[tuple[int, RunSummary]]) -> tuple[list[dict[str, Any]], int]:
    """Those that fit the budget, and how many are left out. A damaged file counts as left out."""
    shown: list[dict[str, Any]] = []
    total = spent_bytes = spent_pixels = 0
    for group, run in runs:
        latest = {picture.name: picture for picture in pictures_in(run.path)}
        total += len(latest)
        for _, picture in sorted(latest.items())[:_MAX_PICTURES_PER_RUN]:
            if spent_bytes > _PICTURE_BUDGET_BYTES or spent_pixels > _PICTURE_BUDGET_PIXELS:
                break
            with suppress(Exception), Image.open(picture.path_in(run.path), "r", ["PNG"]) as file:
                if (pixels := file.width * file.height) <= _MAX_PIXELS:
                    # Encoding it anew leaves all else in the file out.
                    file.thumbnail((_MAX_SIDE, _MAX_SIDE))
                    file.save(encoded := io.BytesIO(), "png")
                    data = base64.b64encode(encoded.getvalue()).decode()
                    spent_bytes, spent_pixels = spent_bytes + len(data), spent_pixels + pixels
                    shown.append(
                        {"group": group, "run": run.name, "data": data, **picture._asdict()}
                    )
    return shown, total - len(shown)

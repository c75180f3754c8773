"""Each run's latest pictures, small enough to go into the page."""

import base64
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from ..storage.pictures import pictures_in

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

"""A run's curves. Every run draws them, so Pillow does it: matplotlib would take a second."""

import io
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ...general_util.files import replacing
from ..runs.metrics import MetricKey
from .history import SPEEDS, Curve, thinned

Panels = dict[str, dict[str, Curve]]
"""By title, then by the line's label."""
_OTHER_LINE, _MAX_PANELS = "other", 12
_COLOURS = {"train": "#3b76d9", "val": "#e8772e", "test": "#2a9d68", _OTHER_LINE: "#8e63ce"}
_PALE_COLOURS = {"val": "#f4bb96", "test": "#94ceb3"}
_TITLES = {"acc": "accuracy", "grad_norm": "gradient norm", "lr": "learning rate"}
# A panel is drawn at twice its size, which smooths its lines.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 920, 700, 140, 870, 110, 590


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(draw_panels(panels_of(curves)))


def draw_panels(panels: Panels) -> bytes:
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    width, height = _WIDTH // 2, _HEIGHT // 2
    picture = Image.new(
        "RGB", (width * columns, height * math.ceil(len(panels) / columns)), "white"
    )
    for index, (name, lines) in enumerate(panels.items()):
        panel = _draw_panel(_TITLES.get(name, name), lines).reduce(2)
        picture.paste(panel, (index % columns * width, index // columns * height))
    picture.save(png := io.BytesIO(), "png", compress_level=3)
    return png.getvalue()


def panels_of(curves: dict[str, Curve]) -> Panels:
    """Curves by metric, then by line: the loss first, a user's own next to last, then the rate."""
    panels: Panels = defaultdict(dict, loss={})
    for name, curve in curves.items():
        if (key := MetricKey.parse(name)).is_measured:
            panels[key.name_without_ema][f"{key.split}, EMA" if key.is_ema else key.split] = curve
        elif name not in ("lr", *SPEEDS):
            panels[name][_OTHER_LINE] = curve
    rate = {"lr": {_OTHER_LINE: curves["lr"]}} if "lr" in curves else {}
    return dict(list(panels.items())[: _MAX_PANELS - 1]) | rate


def _draw_panel(title: str, lines: dict[str, Curve]) -> Image.Image:
    lines = {label: thinned(curve, 1000) for label, curve in lines.items()}
    points = [point for curve in lines.values() for point in curve] or [(0, 0)]
    xs = _Axis([0, 4, *(step for step, _ in points)], _LEFT, _RIGHT)
    ys = _Axis([value for _, value in points], _BOTTOM, _TOP)
    draw = ImageDraw.Draw(panel := Image.new("RGB", (_WIDTH, _HEIGHT), "white"))
    write = partial(draw.text, fill="#222222", font=ImageFont.load_default(26))
    write((_LEFT, 30), ascii(title)[1:-1][:50])  # The font has no other letters.
    write(((_LEFT + _RIGHT) / 2, _BOTTOM + 55), "step", anchor="ma")
    for step in xs.ticks:
        draw.line((xs.pixel(step), _TOP, xs.pixel(step), _BOTTOM), "#e4e7ed", 2)
        write((xs.pixel(step), _BOTTOM + 15), f"{step:.0f}", anchor="ma")
    for value in ys.ticks:
        draw.line((_LEFT, ys.pixel(value), _RIGHT, ys.pixel(value)), "#e4e7ed", 2)
        write((_LEFT - 15, ys.pixel(value)), f"{value:.6g}", anchor="rm")
    for number, (label, curve) in enumerate(lines.items()):
        split, _, averaged = label.partition(", ")
        colour = (_PALE_COLOURS if averaged else _COLOURS).get(
            split, f"hsl({number * 137 % 360},60%,45%)"
        )
        pixels = [(xs.pixel(step), ys.pixel(value)) for step, value in curve]
        draw.line(pixels, colour, 4)
        for x, y in pixels if len(pixels) <= (30 if split in ("val", "test") else 1) else ():
            draw.ellipse((x - 6, y - 6, x + 6, y + 6), colour)
        if label != _OTHER_LINE:
            write(
                (_LEFT + min(150, (_RIGHT - _LEFT) // len(lines)) * number, 68), label, fill=colour
            )
    return panel


class _Axis:
    """Runs from a round number below the values, at the pixel `start`, to one above them."""

    def __init__(self, values: list[float], start: int, end: int) -> None:
        low, high = min(values), max(values)
        least = max(high - low, 1e-4 * abs(high), 1e-12) / 6
        power = 10 ** math.floor(math.log10(least))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        first, last = math.floor(low / gap), math.ceil(high / gap)
        self.ticks = [number * gap for number in range(first, max(last, first + 1) + 1)]
        self._start, self._scale = start, (end - start) / (self.ticks[-1] - self.ticks[0])

    def pixel(self, value: float) -> float:
        return self._start + (value - self.ticks[0]) * self._scale

"""Curves and confusion matrices. Pillow draws them, since matplotlib takes a second to import."""

import io
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ...general_util import replacing
from ..runs import MetricKey
from .history import SPEEDS, Curve, thinned

Panels = dict[str, dict[str, Curve]]
"""By title, then by the line's label."""
_OTHER_LINE, _MAX_PANELS = "other", 12
_COLOURS = {"train": "#3b76d9", "val": "#e8772e", "test": "#2a9d68", _OTHER_LINE: "#8e63ce"}
_EMA_COLOURS = {"val, EMA": "#f4bb96", "test, EMA": "#94ceb3"}
_DARK = "#08306b"
_TITLES = {"acc": "accuracy", "grad_norm": "gradient norm", "lr": "learning rate"}
# A panel is drawn at twice its size, which smooths its lines.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 920, 700, 140, 870, 110, 590
_LABEL_WIDTH, _MAX_COUNTED_CLASSES = 200, 20


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(draw_panels(panels_of(curves)))


def draw_panels(panels: Panels) -> bytes:
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    picture = Image.new("RGB", (_WIDTH * columns, _HEIGHT * rows), "white")
    for index, (name, lines) in enumerate(panels.items()):
        corner = index % columns * _WIDTH, index // columns * _HEIGHT
        picture.paste(_draw_panel(_TITLES.get(name, name), lines), corner)
    picture.reduce(2).save(png := io.BytesIO(), "png", compress_level=3)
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
        colour = (_COLOURS | _EMA_COLOURS).get(label, f"hsl({number * 137 % 360},60%,45%)")
        pixels = [(xs.pixel(step), ys.pixel(value)) for step, value in curve]
        draw.line(pixels, colour, 4)
        for x, y in (
            pixels if len(pixels) <= (30 if label.startswith(("val", "test")) else 1) else ()
        ):
            draw.ellipse((x - 6, y - 6, x + 6, y + 6), colour)
        if label != _OTHER_LINE:
            left = _LEFT + min(150, (_RIGHT - _LEFT) // len(lines)) * number
            write((left, 68), label, fill=colour)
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


def plot_confusion(matrix: Any, classes: list[str], path: Path) -> None:
    """Draws an array of counts with true classes in rows, shaded by their share of the row."""
    side, font = min(max(56 * len(classes), 400), 1440), ImageFont.load_default(13)
    cell, shares = side / len(classes), matrix / matrix.sum(1, keepdims=True).clip(1)
    # Mistakes are small shares, which a linear scale would leave white.
    shades = Image.fromarray((255 * shares**0.5).astype("uint8"))
    cells = ImageOps.colorize(shades, "white", _DARK).resize((side, side), Image.Resampling.NEAREST)
    write = partial(ImageDraw.Draw(cells).text, font=font, anchor="mm")
    counted = matrix.nonzero() if len(classes) <= _MAX_COUNTED_CLASSES else ()
    for row, column in zip(*counted, strict=True):
        colour = "white" if shares[row, column] > 0.3 else "black"
        write(((column + 0.5) * cell, (row + 0.5) * cell), str(matrix[row, column]), colour)
    labels = Image.new("RGB", (_LABEL_WIDTH, side), "white")
    for number in range(0, len(classes), math.ceil(12 / cell)):
        place = _LABEL_WIDTH - 6, max((number + 0.5) * cell, 6)
        ImageDraw.Draw(labels).text(place, _label(classes[number], number), "black", font, "rm")
    picture = ImageOps.expand(cells, (_LABEL_WIDTH, 60, 20, _LABEL_WIDTH), "white")
    picture.paste(labels, (0, 60))
    picture.paste(labels.rotate(90, expand=True), (_LABEL_WIDTH, 60 + side))
    title = (
        f"Accuracy {matrix.trace() / max(matrix.sum(), 1):.2%} of {matrix.sum():,} samples\n"
        "Rows are true classes, and columns predicted ones.\nDarker is a larger share of the row."
    )
    ImageDraw.Draw(picture).text((_LABEL_WIDTH, 6), title, "black", font)
    with replacing(path) as scratch:
        picture.save(scratch, "png")


def _label(name: str, number: int) -> str:
    """The font has only ASCII. `evaluate` prints each class's number beside its name."""
    if not (name.isascii() and name.isprintable()):
        return f"class {number}"
    return name if len(name) <= 24 else f"{name[:10]}..{name[-12:]}"  # It must fit _LABEL_WIDTH.

"""The pictures of one run: its curves, and a confusion matrix."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font

from ...general_util.files import replacing
from ..runs.metrics import MetricKey
from .history import SPEEDS, Curve, thinned

Panels = dict[str, dict[str, Curve]]
"""By title, then by the line's label."""
_OTHER_LINE = "other"
_COLOURS = {"train": "#3b76d9", "val": "#e8772e", "test": "#2a9d68", _OTHER_LINE: "#8e63ce"}
_STYLE = {
    "text.parse_math": False,  # A name with $ is no formula.
    "font.size": 9,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_TITLES = {"acc": "accuracy", "grad_norm": "gradient norm", "lr": "learning rate"}
_MAX_PANELS, _MAX_LABEL_LENGTH = 12, 24
_MAX_NAMED_CLASSES, _MAX_COUNTED_CLASSES = 120, 20


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(draw_panels(panels_of(curves)))


def draw_panels(panels: Panels) -> bytes:
    """Every run draws this, so its margins are set by hand: a layout engine would draw it twice."""
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    with _figure(4.2 * columns, 3.2 * rows) as figure:
        for index, (name, lines) in enumerate(panels.items()):
            row, column = divmod(index, columns)
            left, bottom = (column + 0.18) / columns, (rows - row - 0.84) / rows
            axes = figure.add_axes((left, bottom, 0.77 / columns, 0.73 / rows))
            _draw_panel(axes, _label(_TITLES.get(name, name), f"metric {index}"), lines)
        return _as_png(figure)


def plot_confusion(matrix: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """Draw counts with true classes in rows, coloured by their share of the row."""
    n = len(classes)
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    side = min(max(3.0, 0.5 * n), 12.0)
    with _figure(side + 2.5, side + 2) as figure, replacing(path) as scratch:
        figure.set_layout_engine("compressed")
        axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
        # Mistakes are small shares, which a linear scale would leave white.
        image = axes.imshow(shares, "Blues", PowerNorm(0.5, 0, 1), interpolation="nearest")
        accuracy = np.trace(matrix) / max(matrix.sum(), 1)
        axes.set_title(f"accuracy {accuracy:.2%} of {int(matrix.sum()):,} samples")
        if n <= _MAX_NAMED_CLASSES:
            labels = [_label(name, f"class {index}") for index, name in enumerate(classes)]
            is_crowded = max(map(len, labels)) > 3 or n > _MAX_COUNTED_CLASSES
            axes.set_yticks(range(n), labels)
            axes.set_xticks(range(n), labels, rotation=90 if is_crowded else 0)
            axes.tick_params(labelsize=min(9.0, 0.8 * 72 * side / n))
        for row, column in np.argwhere(matrix) if n <= _MAX_COUNTED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.35 else "black"
            axes.text(column, row, f"{matrix[row, column]:.0f}", ha="center", va="center", c=colour)
        figure.colorbar(
            image,
            ticks=[0, 0.01, 0.1, 0.25, 0.5, 1],
            format="{x:.0%}",
            label="share of the true class",
        )
        scratch.write_bytes(_as_png(figure))


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    # A user's own style could ask for LaTeX or a layout engine.
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(width, height), dpi=110)


def _as_png(figure: Figure) -> bytes:
    FigureCanvasAgg(figure).print_png(png := io.BytesIO(), pil_kwargs={"compress_level": 3})
    return png.getvalue()


def _label(text: str, fallback: str) -> str:
    """The text, shortened, or the fallback if the font would show boxes for it."""
    font = get_font(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if not text.isprintable() or not all(font.get_char_index(ord(char)) for char in text):
        return fallback
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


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


def _draw_panel(axes: Axes, title: str, splits: dict[str, Curve]) -> None:
    for label, curve in splits.items():
        split, _, averaged = label.partition(", ")
        steps, values = zip(*thinned(curve, 1000), strict=True)
        marker = "o" if len(steps) <= (30 if split in ("val", "test") else 1) else ""
        colour, dashes = _COLOURS.get(split), "--" if averaged else "-"
        axes.plot(steps, values, dashes, color=colour, label=label, lw=1.3, marker=marker, ms=3.5)
    axes.set_title(title, y=1)  # A fixed position spares matplotlib from measuring the labels.
    axes.set(xlabel="step", xlim=(0, None))
    axes.locator_params(nbins=5)
    axes.grid(color="#e4e7ed")
    if splits.keys() - {_OTHER_LINE}:
        axes.legend()

"""The picture of a confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font

from ...general_util.files import replacing

_MAX_NAMED_CLASSES, _MAX_COUNTED_CLASSES, _MAX_LABEL_LENGTH = 120, 20, 24


def plot_confusion(matrix: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """Draw counts with true classes in rows, coloured by their share of the row."""
    n = len(classes)
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    side = min(max(3.0, 0.5 * n), 12.0)
    # A user's own style could ask for LaTeX. A name with $ is no formula.
    style = {"text.parse_math": False, "font.size": 9}
    with matplotlib.style.context(["default", style]), replacing(path) as scratch:
        figure = Figure(figsize=(side + 2.5, side + 2), dpi=110, layout="compressed")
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
        FigureCanvasAgg(figure).print_png(scratch)


def _label(text: str, fallback: str) -> str:
    """The text, shortened, or the fallback if the font would show boxes for it."""
    font = get_font(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if not text.isprintable() or not all(font.get_char_index(ord(char)) for char in text):
        return fallback
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"

import math

import numpy as np
import pytest
from PIL import Image

from anyrank.trainer.reports.history import curves_of
from anyrank.trainer.reports.plots import plot_confusion, plot_curves

pytestmark = pytest.mark.filterwarnings("error")

TRAIN, VAL, TEST = (0x3B, 0x76, 0xD9), (0xE8, 0x77, 0x2E), (0x2A, 0x9D, 0x68)


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def where(picture, colour):
    return (picture == colour).all(axis=-1)


def test_each_split_is_drawn_even_as_a_single_point(tmp_path):
    history = [
        {"step": 1, "epoch": 1, "train/loss": 2.0, "lr": 0.1, "samples_per_s": 9.0},
        {"step": 1, "epoch": 1, "val/loss": 1.5, "test/loss": 1.0, "test/count": 9},
    ]
    plot_curves(curves_of(history), tmp_path / "curves.png")
    picture = pixels(tmp_path / "curves.png")
    assert all(where(picture, colour).any() for colour in (TRAIN, VAL, TEST))
    assert [path.name for path in tmp_path.iterdir()] == ["curves.png"]


def test_a_tasks_own_metric_gets_a_panel(tmp_path):
    line = {"step": 1, "train/loss": 2.0, "lr": 0.1}
    plot_curves(curves_of([line]), tmp_path / "two.png")
    plot_curves(curves_of([{**line, r"val/$\cost$": 3.0}]), tmp_path / "three.png")
    two, three = (pixels(tmp_path / name).shape[1] for name in ("two.png", "three.png"))
    assert three / two == pytest.approx(1.5, abs=0.01)


def test_averaged_weights_share_a_panel_and_a_callbacks_line_gets_its_own(tmp_path):
    line = {"step": 1, "val/loss": 2.0, "samples_per_s": 9.0}
    plot_curves(curves_of([line]), tmp_path / "one.png")
    plot_curves(
        curves_of([{**line, "val/ema_loss": 1.0, "weight_norm": 3.0}]), tmp_path / "two.png"
    )
    one, two = (pixels(tmp_path / name).shape[1] for name in ("one.png", "two.png"))
    assert two / one == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("history", [[], [{"step": 0, "train/loss": math.nan, "lr": 0.0}]])
def test_a_run_with_nothing_to_show_still_gets_its_picture(tmp_path, history):
    plot_curves(curves_of(history), tmp_path / "curves.png")
    assert pixels(tmp_path / "curves.png").size


def test_rows_are_true_classes_and_columns_predicted_ones(tmp_path):
    # Both classes are taken for the first, so the dark cells make a column.
    plot_confusion(np.array([[5, 0], [7, 0]]), ["a", "b"], tmp_path / "confusion.png")
    dark = where(pixels(tmp_path / "confusion.png"), (8, 48, 107))
    height, width = (dark.sum(axis=1) > 50).sum(), (dark.sum(axis=0) > 50).sum()
    assert height / width == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("n", [6, 1000])
def test_any_class_names_are_drawn_without_complaint(tmp_path, n):
    classes = [r"$\oops$", "猫", "кошка", "a\nb\udcff", "long" * 50, *map(str, range(n - 5))]
    matrix = np.eye(n, dtype=np.int64)
    matrix[0, 0] = 0
    plot_confusion(matrix, classes, tmp_path / "confusion.png")
    assert max(pixels(tmp_path / "confusion.png").shape) < 2000

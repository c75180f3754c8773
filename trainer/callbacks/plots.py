"""Drawing curves.png at the end of a run."""

from ...general_util.logger import get_child_logger
from ..reports.curves import read_curves
from ..reports.plots import plot_curves
from ..training.hooks import Callback, LiveRun

log = get_child_logger("train")


class Plots(Callback):
    def on_end(self, run: LiveRun) -> None:
        try:
            plot_curves(read_curves(run.folder), run.folder / "curves.png")
        except Exception as error:  # The run's results do not depend on the picture.
            log.warning(f"cannot draw curves.png: {error}")

"""What a person sees of a run: a bar on a terminal, and plain lines everywhere."""

import sys
from collections.abc import Mapping
from typing import Any

from ..general_util.logger import FILE_ONLY, get_child_logger
from .progress import Length

log = get_child_logger("train")


def format_metrics(metrics: Mapping[str, float]) -> str:
    def shown(name: str, value: float) -> str:
        if name == "samples_per_s":
            return f"{value:,.0f} samples/s"
        return f"{name} {value:.2%}" if name.endswith("acc") else f"{name} {value:.4g}"

    return "  ".join(shown(*item) for item in metrics.items() if not item[0].endswith("/count"))


class Display:
    def __init__(self, length: Length, step: int, speaks: bool) -> None:
        self._length = length
        self._bar: Any = None
        if speaks and sys.stdout.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=f"epoch {length.epoch_of(step + 1)}",
                total=length.total_steps,
                initial=step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            )

    def stepped(self) -> None:
        if self._bar:
            self._bar.update()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        epoch, is_training = self._length.epoch_of(step), "train/loss" in metrics
        line = f"epoch {epoch}  step {step}/{self._length.total_steps}  {format_metrics(metrics)}"
        log.info(line, extra=FILE_ONLY if self._bar and is_training else None)
        if self._bar and is_training:
            brief = {name.removeprefix("train/"): metrics[name] for name in metrics if name != "lr"}
            self._bar.set_description_str(f"epoch {epoch}", refresh=False)
            self._bar.set_postfix_str(format_metrics(brief), refresh=False)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

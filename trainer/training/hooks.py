"""The hooks that the loop calls, on every rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .progress import Length, Progress


@dataclass
class LiveRun:
    """What a callback sees of the run."""

    rank: int
    folder: Path
    _progress: Progress
    _length: Length

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def epoch(self) -> int:
        return self._length.epoch_of(self.step)


class Callback:
    def on_start(self, run: LiveRun) -> None:
        """Before the first step, and again whenever the run resumes."""

    def after_step(self, run: LiveRun) -> None:
        """After each optimizer step."""

    def after_evaluation(self, run: LiveRun, metrics: dict[str, float]) -> None:
        """After each evaluation."""

    def on_end(self, run: LiveRun) -> None:
        """Once the run is complete and its weights are written. An interruption is no end."""


@dataclass
class Hooks:
    run: LiveRun
    callbacks: list[Callback]

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.run, *arguments)

"""Tracing a few steps with torch.profiler."""

from contextlib import ExitStack

import torch

from ...general_util.logger import get_child_logger
from ..training.hooks import Callback, LiveRun

log = get_child_logger("train")


class Profiler(Callback):
    def __init__(self, total_steps: int, cleanup: ExitStack) -> None:
        self._total_steps, self._cleanup = total_steps, cleanup

    def on_start(self, run: LiveRun) -> None:
        path, warmup = run.folder / "trace.json", min(2, (self._total_steps - run.step) // 2)
        self._cleanup.callback(log.info, f"The trace is {path}; open it in Perfetto.")
        self._profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=5, repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        )
        self._cleanup.enter_context(self._profiler)

    def after_step(self, run: LiveRun) -> None:
        self._profiler.step()

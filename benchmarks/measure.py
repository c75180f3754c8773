"""Running one contender in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import harmonic_mean

from anyrank.trainer.runs.stored_run import open_run

ROOT = Path(__file__).resolve().parents[1]
_LIMIT_S = 3600
Figures = dict[str, float]


def run_process(arguments: list[str]) -> tuple[Figures, str]:
    """Its time, the peak memory of its largest process, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=output, stderr=output
        )
        limit = threading.Timer(_LIMIT_S, process.kill)
        limit.daemon = True
        limit.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        limit.cancel()
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{text}")
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "peak_mb": usage.ru_maxrss * unit / 2**20}, text


@dataclass(frozen=True)
class Script:
    """A command that may print its figures as a line of JSON."""

    arguments: list[str]

    def __call__(self) -> Figures:
        figures, text = run_process(self.arguments)
        lines = [line for line in text.splitlines() if line.startswith('{"')]
        return figures | (json.loads(lines[-1]) if lines else {})


@dataclass(frozen=True)
class Anyrank:
    """train.py. The steps before its first line of metrics are the warm-up."""

    overrides: list[str]

    def __call__(self) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            figures, _ = run_process(["train.py", *self.overrides, f"run_dir={folder}"])
            run = open_run(Path(folder))
            lines = [line for line in run.history() if "samples_per_s" in line]
        # Each line gives the speed of the steps since the line before.
        windows = [(b["step"] - a["step"], b["samples_per_s"]) for a, b in pairwise(lines)]
        if windows:
            steps, speeds = zip(*windows, strict=True)
            figures["samples_per_s"] = harmonic_mean(speeds, steps)
        return figures | {"accuracy": run.metrics.get("test/acc", 0.0)}


@dataclass(frozen=True)
class Sweep:
    """train.py -m over seeds."""

    overrides: list[str]
    jobs: int

    def __call__(self) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            seeds = f"seed=range({self.jobs})"
            return run_process(["train.py", "-m", *self.overrides, seeds, f"run_dir={folder}"])[0]

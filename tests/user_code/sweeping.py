"""Callbacks through which the tests watch and disturb a sweep's jobs."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

import anyrank


class Meeting(anyrank.Callback):
    """Waits until `count` jobs have begun, which only jobs that run at once can do."""

    def __init__(self, count=2):
        self.count = count

    def on_start(self, run):
        seen = {
            "cpus": sorted(os.sched_getaffinity(0)),
            "threads": torch.get_num_threads(),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "device": next(run.model.parameters()).device.type,
            "began": time.time(),
        }
        self.note, self.seen = run.folder / f"seen-{run.rank}.json", seen
        self.note.write_text(json.dumps(seen))
        deadline = time.monotonic() + 60
        while len(list(run.folder.parent.glob("*/seen-0.json"))) < self.count:
            assert time.monotonic() < deadline, "no other job has started"
            time.sleep(0.02)
        for word in ("one ", "whole ", f"line of seed {run.config['seed']}\n"):
            print(word, end="", flush=True)
            time.sleep(0.12)

    def on_end(self, run):
        self.note.write_text(json.dumps(self.seen | {"ended": time.time()}))


class Accident(anyrank.Callback):
    """ACCIDENT="seed-1 4 SIGKILL" strikes after step 4 in the folders that have seed-1 in them."""

    def after_step(self, run):
        name, step, action = os.environ.get("ACCIDENT", "none 0 none").split()
        if name not in run.folder.name or run.step != int(step):
            return
        if action == "raise":
            raise ValueError("an accident")
        if action == "raise-once":
            with suppress(FileExistsError):
                Path("raised").touch(exist_ok=False)
                raise ValueError("an accident")
        elif action == "kill-once":
            with suppress(FileExistsError):
                Path("killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        elif action == "edit":
            Path("mine.py").write_text("this is no Python\n")
        elif action == "wait":
            Path("waiting").touch()
            time.sleep(200)
        else:
            os.kill(os.getpid(), signal.Signals[action])


class ForecastAccident(anyrank.Callback):
    """Logs the steps that it has seen. ACCIDENT="lr-1 24 SIGKILL" strikes in that forecast."""

    steps = passes = 0

    def on_start(self, run):
        name, step, action = os.environ.get("ACCIDENT", "none 0 none").split()

        def after_pass(model, *_):
            self.passes += model.training
            if name in run.folder.name and self.steps == int(step) and self.passes == 2:
                with suppress(FileExistsError):
                    Path("struck").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.Signals[action])

        run.model.register_forward_hook(after_pass)

    def after_step(self, run):
        self.steps, self.passes = self.steps + 1, 0
        run.log({"seen": self.steps})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def hurried(step, total):
    """A line to zero over 72 steps, whose last 48 are passed through in two."""
    return (72 - {24: 36, 25: 60}.get(step, step)) / 72

"""A dataset that hangs, or talks, on cue."""

import json
import os
import signal
import time
from pathlib import Path

import torch

import anyrank
from anyrank.general_util.compat import count_collectives


class Unreliable(torch.utils.data.Dataset):
    """HANG="1 sleep" or "1 freeze" holds rank 1 up, once ./run has a checkpoint.

    With GATE set, it then prints a line for each sample, and waits for that file to exist.
    """

    def __init__(self, size=40):
        self.inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if any(Path().glob("run/checkpoints/step-*")):
            self._misbehave()
        return self.inputs[index], int(self.inputs[index, 0] > 0)

    def _misbehave(self):
        rank, _, action = os.environ.get("HANG", "").partition(" ")
        if rank == os.environ.get("RANK"):
            if action == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        if "GATE" in os.environ:
            deadline = time.monotonic() + 200
            while not Path(os.environ["GATE"]).exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            print("a sample was read", flush=True)


class WritesCounts(anyrank.Callback):
    """Writes what the rank would tell rank 0, at a point that all ranks have reached."""

    def on_end(self, run):
        Path(f"counts-{os.environ['RANK']}.json").write_text(json.dumps(count_collectives()))


CONFIG = [
    "model=linear",
    "data=custom",
    "data.train._target_=accidents.Unreliable",
    "data.test._target_=accidents.Unreliable",
    "data.allow_overlap=true",
    "data.num_workers=0",
    "trainer.batch_size=8",
    "trainer.micro_batch_size=4",
    "trainer.max_epochs=2",
    "trainer.checkpoint_every=2",
    "trainer.device=cpu",
    "trainer.plot=false",
]

"""User code that needs a secret, or that leaves without a word."""

import ctypes
import hashlib
import os
from pathlib import Path

from torch import nn

import anyrank


def digest(value):
    return hashlib.sha256(str(value).encode()).hexdigest()


def _note(token):
    """Its checksum, in the working directory."""
    with Path("received.txt").open("a") as file:
        print(os.environ.get("RANK", "0"), digest(token), file=file)


class Client(anyrank.Callback):
    def __init__(self, token):
        _note(token)


def model(in_features, num_outputs, token=None, fails=False, **_):
    _note(token)
    if fails:
        raise PermissionError(f"the server refuses {token}")
    return nn.Linear(in_features, num_outputs)


def received(folder="."):
    """Each rank and checksum since the last call."""
    lines = Path(folder, "received.txt").read_text().splitlines()
    Path(folder, "received.txt").unlink()
    return {tuple(line.split()) for line in lines}


def holding(secret, folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if secret in str(path) or secret.encode() in path.read_bytes()]


class Leave(anyrank.Callback):
    def __init__(self, how):
        self.how = how

    def after_step(self, run):
        if self.how == "native":
            ctypes.CDLL(None)._exit(0)
        if self.how == "python":
            os._exit(0)
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


# Computed, since this file and its bytecode are in each run's snapshot.
SECRET, ROTATED = (f"made-up-{part * 4}" for part in ("7c2e", "90ab"))
CLIENT = ["+callbacks.client._target_=guarded.Client", f"+callbacks.client.token={SECRET}"]
GUARDED = [
    "model=custom",
    "model._target_=guarded.model",
    "data.kind=regression",
    "data.train_size=16",
    "data.test_size=8",
    "trainer.batch_size=8",
    "trainer.max_epochs=1",
    "trainer.device=cpu",
    "trainer.plot=false",
]

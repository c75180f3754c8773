"""A user's project in the working directory, whose files a test edits between commands."""

import importlib
import json
import sys

import pytest

import anyrank
from tests.support import run_command

NET = """from torch import nn
from parts import activation


def make():
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 3))
"""
PARTS = "from torch.nn import {} as activation\n"
ROWS = """import torch


def load(seed):
    inputs = torch.randn(24, 4, generator=torch.Generator().manual_seed(seed))
    labels = (inputs[:, :3].argmax(1) + int(open("shift.txt").read())) % 3
    return torch.utils.data.TensorDataset(inputs, labels)
"""
JOB = [
    "model=custom",
    "model._target_=net.make",
    "data=custom",
    "data.train._target_=rows.load",
    "+data.train.seed=1",
    "data.test._target_=rows.load",
    "+data.test.seed=2",
    "optimizer.lr=0.05",
    "trainer.batch_size=8",
    "trainer.max_epochs=1",
    "trainer.precision=fp32",
    "trainer.layout=contiguous",
    "trainer.device=cpu",
    "trainer.plot=false",
]


class Project:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.write({"net.py": NET, "rows.py": ROWS, "shift.txt": "0", "plots.py": ""})
        self.use("Tanh")

    def write(self, files):
        """The next command imports afresh, as a new process would."""
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.forget()

    def forget(self):
        for name, module in list(sys.modules.items()):
            attributes = getattr(module, "__dict__", {})
            place = attributes.get("__file__") or attributes.get("__path__")
            if str(self.folder.parent) in str(place):
                del sys.modules[name]
        importlib.invalidate_caches()

    def use(self, activation):
        self.write({"parts.py": PARTS.format(activation)})

    def train(self, *overrides, name="run", **options):
        return anyrank.train([*JOB, f"run_dir={name}", *overrides], **options)

    def evaluate(self, *words, name="run"):
        assert run_command("evaluate", name, *words) == 0
        return json.loads(self.output().splitlines()[-1])

    def output(self):
        return "".join(reversed(self._capsys.readouterr()))


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Edits within a second must count.
    made = Project(folder, capsys)
    yield made
    made.forget()

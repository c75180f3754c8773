"""Starting real commands, and comparing their runs."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from anyrank.data.images import synthetic
from anyrank.trainer import cli
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.runs.run_folder import read_history
from anyrank.trainer.runs.stored_run import open_run
from tests.warm import ADDRESS, WarmPopen

ROOT = Path(__file__).resolve().parents[1]
USER_CODE = ROOT / "tests" / "user_code"
EXAMPLES = ROOT / "docs" / "examples"
BIN = Path(sys.executable).parent
TRAIN = [sys.executable, str(ROOT / "train.py")]
ANYRANK = [sys.executable, "-m", "anyrank"]
INTERRUPTED = 75

# Five steps on 49 samples; the last batch is a single sample.
SMALL = [
    "data.train_size=49",
    "data.test_size=101",
    "data.image_size=12",
    "data.crop_padding=2",
    "data.flip=true",
    "trainer.batch_size=12",
    "trainer.max_epochs=1",
    "trainer.precision=fp32",
    "trainer.device=cpu",
    "trainer.plot=false",
]
SMOOTH = [
    *SMALL,
    "model=custom",
    "model._target_=zoo.Smooth",
    "optimizer=sgd",
    "trainer.micro_batch_size=4",
    "trainer.clip_grad_norm=0.5",
]
TRIPWIRE = ["task=custom", "task._target_=zoo.tripwire"]
NOISY = [
    "model=linear",
    "data=custom",
    "data.train._target_=zoo.Noisy",
    "data.test._target_=zoo.Noisy",
    "+data.test.size=11",
    "trainer.batch_size=8",
    "trainer.max_epochs=2",
    "trainer.device=cpu",
    "trainer.plot=false",
]


def run_command(*words):
    """The real command line, in this process. It returns the exit status, or raises the error."""
    return cli._dispatch([str(word) for word in words])


def extended(*values):
    """A further row for a test whose other rows hold the same promise, and which CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.extended)


def torchrun(*options):
    return [BIN / "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *options]


def deepspeed(ranks):
    return [BIN / "deepspeed", f"--num_gpus={ranks}"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return result


class Process:
    """A command whose descendants can all be found: by a mark in their environment or, if it
    was forked by the server at the address `warm`, by their process group.

    If it `hands_over`, that server also runs the commands of Python that its launcher starts.
    """

    def __init__(self, command, cwd, env, warm=None, hands_over=False):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        site = [ROOT / "tests" / "warm_site"] if hands_over else []
        paths = os.pathsep.join(map(str, [USER_CODE, EXAMPLES, ROOT, *site, *inherited]))
        env = {ADDRESS: warm, **env}
        variables = {**os.environ, "PYTHONPATH": paths, "TEST_MARK": self._log.name, **env}
        variables["PATH"] = f"{BIN}{os.pathsep}{variables['PATH']}"
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        options = {"cwd": cwd, "env": variables, "stdout": self._log}
        self._is_warm = warm and command[0] == sys.executable
        if self._is_warm:
            self.popen = WarmPopen(warm, command, **options)
        else:
            words = [str(word) for word in command]
            self.popen = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, **options
            )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def finish(self, status=0, seconds=240):
        """Wait, and check the exit status: a number, or "failure" for any but 0."""
        actual = self.popen.wait(seconds)
        assert actual != 0 if status == "failure" else actual == status, f"{actual}:\n{self.output}"
        return self.output

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if self._is_warm and os.getpgid(process.pid) == self.popen.pid:
                    found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
                elif not self._is_warm and process.environ().get("TEST_MARK") == self._log.name:
                    found.append(process)
        return found

    def kill(self):
        """Stops them all first, so that none sees another die."""
        family = self.family()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    action(process)
        self.popen.wait(30)


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def history_of(folder):
    """Timings aside."""
    lines = read_history(Path(folder))
    assert len(lines) == (Path(folder) / "metrics.jsonl").read_text().count("\n")
    return [{k: v for k, v in line.items() if not k.endswith("_per_s")} for line in lines]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_agree(folder, reference, *, world_size, engine="ddp", tolerance=1e-5):
    run, expected = open_run(Path(folder)), open_run(Path(reference))
    assert (run.status, run.record["step"]) == ("finished", expected.record["step"])
    assert (run.record["world_size"], run.record["engine"]) == (world_size, engine)
    assert run.metrics["test/count"] == expected.metrics["test/count"]
    actual, wanted = weights_of(folder), weights_of(reference)
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in wanted.items()}
    for name in wanted:
        torch.testing.assert_close(
            actual[name], wanted[name], atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
    losses = [
        [line["train/loss"] for line in history_of(path) if "train/loss" in line]
        for path in (folder, reference)
    ]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)


def assert_identical(folder, reference):
    actual, wanted = weights_of(folder), weights_of(reference)
    assert actual.keys() == wanted.keys()
    assert [name for name in wanted if not torch.equal(actual[name], wanted[name])] == []
    assert history_of(folder) == history_of(reference)


def assert_three_finished_runs(folder, *, world_size, engine="ddp"):
    runs = [open_run(path.parent) for path in Path(folder).rglob("run.json")]
    assert sorted(run.config["seed"] for run in runs) == [0, 1, 2]
    assert {(run.status, len(run.record["attempts"])) for run in runs} == {("finished", 1)}
    assert {(r.record["world_size"], r.record["engine"]) for r in runs} == {(world_size, engine)}
    assert {path.name for path in Path(folder).glob("[!.]*/")} >= {run.path.name for run in runs}


def wait_for_step(folder, step=1):
    wait_until(lambda: any(line["step"] >= step for line in read_history(Path(folder))), 150)


def write_image_folder(root, sizes=(("train", 12), ("val", 2), ("test", 4))):
    for number, (split, count) in enumerate(sizes):
        samples = synthetic.images(3 * count, number, 16, 3, 3)
        for index, (pixels, label) in enumerate(zip(samples.inputs, samples.targets, strict=True)):
            folder = root / split / ("cat", "dog", "éléphant")[label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.numpy()).save(folder / f"{index // 3}.png")
    return root


def config_of(*overrides):
    composer = Composer()
    return composer.resolve(composer.compose(overrides))


def images(count, split):
    samples = synthetic.images(count, split, 12, 1, 10)
    return (samples.inputs.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25, samples.targets


REGRESSION = ["model=linear", "data.train_size=50", "trainer.plot=false", "trainer.device=cpu"]

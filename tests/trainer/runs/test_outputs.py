"""No command's output takes the place of a run's file, or of one that the user did not name."""

import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from anyrank.general_util.errors import RunError, UserError
from anyrank.trainer import cli
from anyrank.trainer.commands import export
from tests.support import SMOOTH, snapshot

EXPORT = "export run --format state_dict --output"


def command(line):
    assert cli._dispatch(line.split()) == 0


@pytest.fixture(autouse=True)
def two_runs(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "other"):
        shutil.copytree(reference(*SMOOTH, "trainer.ema=0.9"), name)


class Pretrained(torch.nn.Linear):
    def save_pretrained(self, folder):
        save_file(self.state_dict(), Path(folder, "model.safetensors"))
        Path(folder, "README.md").write_text("A layer.")

    @classmethod
    def from_pretrained(cls, folder):
        model = cls(64, 64)
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model


@pytest.fixture
def pretrained(monkeypatch):
    monkeypatch.setattr(export, "load_model", lambda *_: Pretrained(64, 64))


@pytest.mark.parametrize(
    "line",
    [
        f"{EXPORT} run/ema.safetensors",
        f"{EXPORT} other/model.safetensors",
        f"{EXPORT} other/checkpoints/step-000000005/tensors-00000.safetensors",
        f"{EXPORT} copied-checkpoint/tensors-00000.safetensors",
        f"{EXPORT} other/checkpoints/new.pt",
        f"{EXPORT} link/train.log",
        "export run --format huggingface --output other",
        "predict run test --output other/metrics.jsonl",
        "predict run test --output other/callbacks-table.csv",
        "evaluate run --output other",
        "report run --output other/checkpoints",
    ],
)
def test_no_output_replaces_a_file_of_any_run(line):
    Path("link").symlink_to("other")
    shutil.copytree("other/checkpoints/step-000000005", "copied-checkpoint")
    for name in ("callbacks-table.csv", "confusion.png"):
        Path("other", name).write_text("the run's own")
    before = snapshot(".")
    with pytest.raises(UserError, match="is part of the run in"):
        command(line)
    assert snapshot(".") == before


@pytest.mark.parametrize("folder", [".", "run", "run/exports", "another-program"])
def test_a_file_that_the_user_names_is_written_again_and_again(folder):
    Path("another-program").mkdir()
    for name in ("another-program/run.json", "another-program/out.pt", "out.pt"):
        Path(name).write_text("{}")
    for weights in ("ema", "final"):
        command(f"{EXPORT} {folder}/out.pt --weights {weights}")
        command(f"predict run test --output {folder}/out.csv --weights {weights}")
    assert torch.load(f"{folder}/out.pt", weights_only=True)
    assert len(Path(folder, "out.csv").read_text().splitlines()) == 102


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("report run", "report.csv"),
        ("report run other", "report.html"),
        ("replay run --step 1 --output .", "samples.csv"),
        ("evaluate run --output .", "confusion.png"),
        ("export run --format huggingface --output .", "README.md"),
    ],
)
def test_a_file_that_anyrank_names_is_replaced_only_if_anyrank_wrote_it(line, name):
    def assert_kept():
        before = snapshot(".")
        with pytest.raises(UserError, match=f"{name} exists, and is not as anyrank wrote it"):
            command(line)
        assert snapshot(".") == before

    Path(name).write_text("a week of notes")
    assert_kept()
    Path(name).unlink()
    command(line)
    command(line)
    Path(name).write_bytes(Path(name).read_bytes() + b"a remark of the user's")
    assert_kept()


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "output", ["state_dict a.pt", "state_dict a.safetensors", "pt2 a.pt2", "huggingface folder"]
)
def test_an_export_without_room_says_so_and_keeps_the_earlier_one(request, capsys, output):
    kind, name = output.split()
    if kind == "huggingface":
        request.getfixturevalue("pretrained")
    command(line := f"export run --format {kind} --output {name}")
    before = snapshot(".")
    with pytest.raises(RunError, match=f"cannot write {name}: File too large"):  # noqa: SIM117
        with files_limited_to(512):
            command(line)
    assert snapshot(".") == before

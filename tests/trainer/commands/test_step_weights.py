"""`--step` of export, evaluate and predict, against a run that ends at that step."""

import json

import pytest
import torch
import zoo
from safetensors.torch import load_file

from tests.support import ANYRANK, SMOOTH, TRAIN, extended, run_command, snapshot, weights_of

pytestmark = pytest.mark.slow

STEADY = [*SMOOTH, "scheduler=constant"]
EXPORT = ["--format", "state_dict", "--output", "w.safetensors"]


def assert_exported(tmp_path, folder):
    torch.testing.assert_close(
        load_file(tmp_path / "w.safetensors"), weights_of(folder), atol=0, rtol=0
    )


def test_each_command_gets_the_weights_of_a_step_without_a_checkpoint(spawn, train, tmp_path):
    run, short = train(*STEADY, "trainer.checkpoint_every=2"), train(*STEADY, "trainer.max_steps=3")
    before = snapshot(run.path)
    assert (
        "Rebuilding steps 3 to 3"
        in spawn(*ANYRANK, "export", run.path, "--step=3", *EXPORT).finish()
    )
    assert_exported(tmp_path, short.path)
    output = spawn(*ANYRANK, "evaluate", run.path, "--step=3", "--output=pictures").finish()
    assert json.loads(output.splitlines()[-1]) == short.metrics
    spawn(*ANYRANK, "predict", run.path, "test", "--step=3", "--output=rebuilt.csv").finish()
    spawn(*ANYRANK, "predict", short.path, "test", "--output=short.csv").finish()
    assert (tmp_path / "rebuilt.csv").read_text() == (tmp_path / "short.csv").read_text()
    assert "Rebuilding" not in spawn(*ANYRANK, "export", run.path, "--step=2", *EXPORT).finish()
    assert_exported(tmp_path, train(*STEADY, "trainer.max_steps=2").path)
    assert snapshot(run.path) == before


@pytest.mark.parametrize("launch", ["dist.nproc=1", extended("dist.nproc=2 engine=fsdp")])
def test_step_0_has_the_weights_that_training_began_with(train, tmp_path, capfd, launch):
    first = train(*STEADY, *launch.split())
    output = ["--format=state_dict", "--output", tmp_path / "w.safetensors"]
    run_command("export", first.path, "--step=0", *output)
    torch.manual_seed(0)
    expected = zoo.Smooth(1, 10).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), expected, atol=0, rtol=0)

    second = train(*STEADY, f"init_from={first.path}")
    run_command("evaluate", second.path, "--step=0")
    assert json.loads(capfd.readouterr().out.splitlines()[-1]) == pytest.approx(first.metrics)
    train(*STEADY, "trainer.max_epochs=2", f"run_dir={first.path}")
    assert run_command("evaluate", second.path, "--step=0") == 2
    assert "have changed since" in capfd.readouterr().err


@pytest.mark.extended
@pytest.mark.parametrize(
    "launch",
    [
        "dist.nproc=1",
        "dist.nproc=2 engine=fsdp",
        pytest.param("trainer.device=cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_step_is_rebuilt_with_the_runs_own_code_and_ranks(spawn, tmp_path, launch):
    (tmp_path / "mine.py").write_text("from zoo import Smooth\n")
    command = [*TRAIN, *STEADY, "model._target_=mine.Smooth", *launch.split()]
    spawn(*command, "run_dir=run").finish()
    spawn(*command, "trainer.max_steps=2", "run_dir=short").finish()
    edited = "import functools, zoo\nSmooth = functools.partial(zoo.Smooth, dropout=0.9)\n"
    (tmp_path / "mine.py").write_text(edited)
    spawn(*ANYRANK, "export", "run", "--step=2", *EXPORT).finish()
    assert_exported(tmp_path, tmp_path / "short")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--step=6", "Give a --step from 0 to 5"),
        ("--step=2 --weights=ema", "not allowed with argument --step"),
    ],
)
def test_a_step_that_cannot_be_had_is_refused(spawn, reference, words, message):
    assert message in spawn(*ANYRANK, "export", reference(), *words.split(), *EXPORT).finish(2)

import json

import pytest
import torch
from safetensors.torch import load_file

from anyrank.general_util.errors import RunError, UserError
from tests.support import SMALL, run_command, weights_of

# At this rate and size, the validation loss soon rises.
OVERFITTING = [
    *SMALL,
    *("model=mlp", "data.val_fraction=0.3", "optimizer.lr=0.03", "scheduler=constant"),
    *("optimized_metric=val/loss", "trainer.max_epochs=40", "trainer.ema=0.5"),
]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_run_that_stops_early_ends_as_one_that_was_only_trained_to_its_best_step(train):
    run = train(*OVERFITTING, "trainer.patience=3")
    evaluations = [line for line in run.history() if "val/loss" in line]
    best = min(evaluations, key=lambda line: line["val/loss"])
    assert run.record["final_step"] == best["step"] < run.record["step"]
    short = train(*OVERFITTING, f"trainer.max_steps={best['step']}")
    assert run.metrics == short.metrics
    for name in ("model.safetensors", "ema.safetensors"):
        assert_equal(load_file(run.path / name), load_file(short.path / name))


def test_resuming_changes_the_final_weights_and_goes_on_from_the_last_step(train):
    run = train(*OVERFITTING, "trainer.patience=2")
    last = train(*OVERFITTING, "trainer.patience=2", "trainer.final_weights=last")
    assert last.record["final_step"] == last.record["step"]
    assert run_command("resume", run.path, "trainer.final_weights=last") == 0
    assert_equal(weights_of(run.path), weights_of(last.path))
    assert json.loads((run.path / "run.json").read_text())["metrics"] == last.metrics
    longer = train(*OVERFITTING, "trainer.patience=4")
    again = ["trainer.patience=4", "trainer.final_weights=best"]
    assert run_command("resume", run.path, *again) == 0
    assert_equal(weights_of(run.path), weights_of(longer.path))


def test_a_lost_best_checkpoint_is_never_replaced_by_the_last_in_silence(train):
    run = train(*OVERFITTING, "trainer.patience=2", "trainer.final_weights=last")
    best = run.path / "checkpoints" / f"step-{run.record['best_step']:09d}"
    (best / "manifest.json").unlink()
    again = ["trainer.patience=2", "trainer.final_weights=best", f"run_dir={run.path}"]
    with pytest.raises(RunError, match=r"trainer\.final_weights=last"):
        train(*OVERFITTING, *again)


def test_best_weights_need_a_val_split(train):
    with pytest.raises(UserError, match="final_weights=best needs a val split"):
        train(*SMALL, "trainer.final_weights=best")

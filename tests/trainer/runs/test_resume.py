"""Resuming in one process; test_resume_across_ranks.py has the runs that move between ranks."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import zoo

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.checkpoint import checkpoint_path, open_checkpoint, saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ANYRANK,
    NOISY,
    SMALL,
    SMOOTH,
    TRIPWIRE,
    assert_identical,
    history_of,
    run_command,
    snapshot,
    weights_of,
)

LONGER = ["trainer.max_epochs=2", "trainer.log_every=4", *TRIPWIRE]
CONFIG = [*SMOOTH, *LONGER, "trainer.micro_batch_size=12", "trainer.checkpoint_every=2"]
QUIRKY = ["model=custom", "model._target_=zoo.Quirky", "optimizer=custom"]
VERSION_1 = Path(__file__).parents[2] / "fixtures" / "run-v1"


@pytest.fixture
def interrupt(train, tmp_path, monkeypatch):
    """Stop a run at a step. Returns the override that names its folder."""

    def run(*overrides, step=7):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("TRIP", f"0 {step} SIGTERM")
            patch.setattr(zoo, "_training_calls", 0)
            train(*overrides, f"run_dir={tmp_path / 'run'}")
        return f"run_dir={tmp_path / 'run'}"

    return run


@pytest.mark.parametrize(
    ("config", "step"),
    [
        ([*SMALL, *LONGER], 7),
        ([*SMALL, *LONGER, "model=pyramidnet", "model.depth=8"], 7),
        ([*SMALL, *LONGER, *QUIRKY, "optimizer._target_=zoo.CountingSGD"], 3),
        ([*CONFIG, "trainer.precision=fp16"], 7),
        (CONFIG, 5),
        (CONFIG, 10),
        ([*NOISY, *LONGER], 7),
        ([*NOISY, *LONGER, "data.num_workers=2"], 7),
    ],
    ids=[
        "net",
        "pyramidnet",
        "quirky",
        "fp16",
        "epoch_end",
        "last_step",
        "no_workers",
        "two_workers",
    ],
)
def test_a_resumed_run_is_bit_identical(train, interrupt, reference, config, step):
    run = train(*config, interrupt(*config, step=step))
    assert run.record["attempts"][1]["start_step"] == step
    assert_identical(run.path, reference(*config))


def test_a_finished_run_does_nothing_until_it_is_extended(train, reference, capsys):
    first = train(*SMOOTH, "scheduler=step")
    before, again = snapshot(first.path), [*SMOOTH, "scheduler=step", f"run_dir={first.path}"]
    train(*again)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(first.path) == before
    train(*again, "trainer.max_epochs=2")
    assert "stretches" not in capsys.readouterr().out
    assert_identical(first.path, reference(*SMOOTH, "scheduler=step", "trainer.max_epochs=2"))


def test_extending_a_cosine_schedule_warns(train, capsys):
    run_command("resume", train(*SMOOTH).path, "trainer.max_epochs=2")
    assert "stretches over 10 steps instead of 5" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "optimizer.lr=0.2",
        "trainer.batch_size=13",
        "+model.dropout=0.1",
        "data.flip=false",
    ],
)
def test_another_experiment_is_refused_and_the_folder_untouched(train, interrupt, tmp_path, change):
    folder = interrupt(*CONFIG, step=1)
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=change.lstrip("+").partition("=")[0]):
        train(*CONFIG, folder, change)
    assert snapshot(tmp_path / "run") == before


def test_changed_data_is_refused(train, interrupt, tmp_path, monkeypatch):
    folder = interrupt(*NOISY, *LONGER, step=1)
    before = snapshot(tmp_path / "run")
    monkeypatch.setattr(zoo.Noisy.__init__, "__defaults__", (40, 0.5, False))
    with pytest.raises(UserError, match="the data has changed"):
        train(*NOISY, *LONGER, folder)
    assert snapshot(tmp_path / "run") == before
    assert train(*NOISY, *LONGER, folder, "data.allow_changed=true").status == "finished"


def test_what_was_set_or_chosen_is_kept(train, interrupt):
    settled = ["trainer.micro_batch_size=5", "trainer.precision=bf16", "trainer.layout=contiguous"]
    folder = interrupt(*CONFIG, *settled, step=1)
    run = train(*CONFIG, folder, "trainer.micro_batch_size=null", "trainer.precision=auto")
    assert list(run.record["choices"].values())[:3] == ["bf16", "contiguous", 5]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["manifest.json", "tensors-00000.safetensors"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(
    train, interrupt, reference, tmp_path, capsys, name
):
    folder = interrupt(*CONFIG, step=9)
    flip_a_bit(checkpoint_path(tmp_path / "run", 9) / name)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "tor')
    run = train(*CONFIG, folder)
    assert "step-000000009 is damaged" in capsys.readouterr().out
    assert run.record["attempts"][1]["start_step"] == 8
    assert_identical(run.path, reference(*CONFIG))


def test_with_no_usable_checkpoint_it_never_starts_again(train, interrupt, tmp_path):
    folder = interrupt(*CONFIG, step=3)
    for step in saved_steps(tmp_path / "run"):
        flip_a_bit(checkpoint_path(tmp_path / "run", step) / "manifest.json")
    with pytest.raises(UserError, match="no usable checkpoint"):
        train(*CONFIG, folder)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(UserError, match="no usable checkpoint"):
        train(*CONFIG, folder)
    assert open_run(tmp_path / "run").status == "interrupted"


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-000000001/manifest.json"])
def test_a_newer_format_is_refused_by_name(train, interrupt, tmp_path, name):
    folder, path = interrupt(*CONFIG, step=1), tmp_path / "run" / name
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        train(*CONFIG, folder)


def test_the_clock_saves_too_and_only_the_last_few_are_kept(train):
    run = train(*SMOOTH, "trainer.checkpoint_minutes=1e-9", "trainer.keep_checkpoints=2")
    assert len(saved_steps(run.path)) == 2


@pytest.mark.parametrize("form", ["run", "safetensors", "state_dict", "wrapped"])
def test_init_from_starts_a_new_run_from_old_weights(train, reference, tmp_path, form):
    old = weights_of(reference())
    source = {"run": reference(), "safetensors": reference() / "model.safetensors"}.get(form)
    if source is None:
        wrapped = {
            "state_dict": {f"module._orig_mod.{name}": old[name] for name in old},
            "epoch": 3,
        }
        torch.save(wrapped if form == "wrapped" else old, source := tmp_path / "old.pt")
    run = train(*SMOOTH, f"init_from={source}", "optimizer.lr=0", "seed=5")
    assert torch.equal(weights_of(run.path)["9.weight"], old["9.weight"])


def test_an_unfinished_run_gives_its_last_checkpoints_weights(train, interrupt, tmp_path):
    constant = [*CONFIG, "scheduler=constant"]
    interrupt(*constant, step=3)
    expected = weights_of(train(*constant, "trainer.max_steps=3").path)
    with pytest.raises(anyrank.RunError, match="--weights last"):
        anyrank.load_model(tmp_path / "run")
    loaded = anyrank.load_model(tmp_path / "run", "last")
    torch.testing.assert_close(dict(loaded.state_dict()), expected, atol=0, rtol=0)
    run = train(*SMOOTH, f"init_from={tmp_path / 'run'}", "optimizer.lr=0")
    assert torch.equal(weights_of(run.path)["9.weight"], expected["9.weight"])


def test_init_from_runs_no_code_and_names_what_does_not_fit(train, tmp_path):
    torch.save(zoo.Smooth(1, 10), tmp_path / "whole.pt")
    with pytest.raises(UserError, match="not a plain state dict"):
        train(*SMOOTH, f"init_from={tmp_path / 'whole.pt'}")
    torch.save(zoo.Smooth(1, 3).state_dict(), tmp_path / "other.pt")
    with pytest.raises(UserError, match=r"9.weight is \[3, 16\] there and \[10, 16\] here"):
        train(*SMOOTH, f"init_from={tmp_path / 'other.pt'}")


def test_a_stored_run_of_version_1_opens_whole_and_resumes(tmp_path):
    """Never regenerate the fixture: a new format version gets a new one beside it."""
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    assert anyrank.load_model(folder).weight.shape == (1, 2)
    keys = {k for p in open_checkpoint(checkpoint_path(folder, 4)).parts(weights=False) for k in p}
    assert keys >= {"optimizer/weight/exp_avg", "optimizer/bias/step"}

    shutil.rmtree(checkpoint_path(folder, 6))
    (folder / "model.safetensors").unlink()
    assert run_command("resume", folder) == 0
    assert open_run(folder).record["attempts"][-1]["start_step"] == 4
    torch.testing.assert_close(weights_of(folder), weights_of(VERSION_1))
    for line, stored in zip(history_of(folder), history_of(VERSION_1), strict=True):
        assert line == pytest.approx(stored)


def test_a_shorter_length_does_not_pass_an_interrupted_run_off_as_finished(train, interrupt):
    with pytest.raises(UserError, match="at step 7, and this run would end at step 5"):
        train(*CONFIG, interrupt(*CONFIG), "trainer.max_epochs=1")


def test_another_optimized_metric_starts_its_own_record(train):
    folder = f"run_dir={train(*SMOOTH).path}"
    run = train(*SMOOTH, folder, "trainer.max_epochs=3", "optimized_metric=test/loss")
    assert run.record["best_value"] == min(
        n["test/loss"] for n in run.history() if "test/loss" in n
    )


def test_a_finished_run_does_not_stand_for_another_optimized_metric(train, capsys):
    job = [*SMOOTH, "data.val_fraction=0.2", "trainer.final_weights=best"]
    job.append(f"run_dir={train(*job).path}")
    for key, value in (("optimized_metric", "val/loss"), ("optimized_mode", "min")):
        with pytest.raises(UserError, match=rf"other settings:\n  {key}: .* -> {value}\n"):
            train(*job, f"{key}={value}")
    for same in ([], ["optimized_metric=val/acc", "optimized_mode=max"]):
        train(*job, *same)
        assert "already finished" in capsys.readouterr().out


def test_a_relative_init_from_means_the_same_wherever_the_run_resumes(
    train, reference, tmp_path, monkeypatch
):
    shutil.copy(reference() / "model.safetensors", tmp_path / "start.safetensors")
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="tripwire"):
        patch.setenv("TRIP", "0 1 raise")
        patch.setattr(zoo, "_training_calls", 0)
        train(*SMOOTH, *TRIPWIRE, "init_from=start.safetensors", "optimizer.lr=0")
    monkeypatch.chdir(tmp_path / "run0")
    assert run_command("resume", Path()) == 0
    assert torch.equal(weights_of(Path())["9.weight"], weights_of(reference())["9.weight"])


def test_a_stored_run_of_version_2_opens_whole_and_resumes(tmp_path):
    """It has frozen weights, an average, a group that starts late, and a callback's state."""
    stored = VERSION_1.with_name("run-v2")
    folder = shutil.copytree(stored, tmp_path / "run")
    for name in ("final", "ema", "last"):
        assert anyrank.load_model(folder, name).memory["calls"] == 6
    shutil.rmtree(checkpoint_path(folder, 6))
    (folder / "model.safetensors").unlink()
    assert run_command("resume", folder) == 0
    assert open_run(folder).record["attempts"][-1]["start_step"] == 4
    torch.testing.assert_close(weights_of(folder), weights_of(stored))
    for line, expected in zip(history_of(folder), history_of(stored), strict=True):
        assert line == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_run_with_code_and_state_opens_whole_and_resumes(spawn, tmp_path, version):
    """It has its code, a task with a trained part, and counters in the task and the optimizer."""
    stored = VERSION_1.with_name(f"run-v{version}")
    folder = shutil.copytree(stored, tmp_path / "run")
    for name in ("final", "ema", "last"):
        assert anyrank.load_model(folder, name, trust=True)[1].num_batches_tracked == 6
    evaluating = spawn(*ANYRANK, "evaluate", folder, "--trust").finish()
    assert json.loads(evaluating.splitlines()[-1])["test/loss"] == pytest.approx(1.749, abs=1e-3)
    shutil.rmtree(checkpoint_path(folder, 6))
    (folder / "model.safetensors").unlink()
    spawn(*ANYRANK, "resume", folder, "--code", "run", "--trust").finish()
    assert open_run(folder).record["attempts"][-1]["start_step"] == 4
    torch.testing.assert_close(weights_of(folder), weights_of(stored))
    for line, expected in zip(history_of(folder), history_of(stored), strict=True):
        assert line == pytest.approx(expected, rel=1e-5)

"""`anyrank clean`, and how much room a finished run's frozen weights take."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.checkpoint import checkpoint_path, saved_steps
from anyrank.trainer.runs.run_folder import record_queued
from tests.support import SMALL, SMOOTH, assert_identical, run_command, snapshot, weights_of

JOB = [*SMOOTH, "scheduler=constant", "trainer.checkpoint_every=2", "trainer.keep_checkpoints=9"]
# The highest loss counts as the best, so that it is an early one.
EARLY_BEST = ["trainer.eval_every=1", "optimized_metric=test/loss", "optimized_mode=max"]
HOLD_LOCK = """import fcntl, sys
fcntl.lockf(file := open(sys.argv[1], "a"), fcntl.LOCK_EX); print(flush=True); input()"""


def assert_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_a_cleaned_run_keeps_its_weights_and_can_go_on(train, tmp_path, capsys):
    job = [*JOB, *EARLY_BEST, "trainer.ema=0.5", "run_dir=" + str(tmp_path / "run")]
    run = train(*job)
    models = {name: anyrank.load_model(run, name) for name in ("final", "best", "last", "ema")}
    before = snapshot(run.path)
    assert run_command("clean", tmp_path) == 0
    assert str(checkpoint_path(run.path, 4)) in capsys.readouterr().out
    assert snapshot(run.path) == before

    assert run_command("clean", tmp_path, "--yes") == 0
    assert saved_steps(run.path) == [best := run.stored.best_step, 5]
    before = snapshot(run.path)
    for name, model in models.items():
        assert_weights(anyrank.load_model(run, name), model.state_dict())
    assert train(*job).metrics == run.metrics
    assert snapshot(run.path) == before
    run_command("fork", run.path, "--step=3", f"run_dir={tmp_path / 'fork'}")
    assert_identical(tmp_path / "fork", run.path)
    run_command("clean", tmp_path, "--yes")
    assert saved_steps(tmp_path / "fork") == sorted({best, 3, 5})
    train(*job, "trainer.max_epochs=2")
    assert_identical(run.path, train(*job[:-1], "trainer.max_epochs=2").path)


def test_a_run_whose_checkpoints_were_deleted_by_hand_does_not_start_again(
    reference, train, tmp_path
):
    run = shutil.copytree(reference(*JOB), tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    before = [(run / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]
    with pytest.raises(UserError, match="no usable checkpoint"):
        train(*JOB, "trainer.max_epochs=2", f"run_dir={run}")
    with pytest.raises(UserError, match=r"has no (usable )?checkpoint"):
        anyrank.load_model(run, "last")
    assert before == [(run / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]
    assert_weights(anyrank.load_model(run), weights_of(run))


def test_what_may_still_be_needed_is_left_alone(reference, train, tmp_path):
    def copy(name, **fields):
        folder = shutil.copytree(reference(*JOB), tmp_path / name)
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | fields))
        return folder

    for status in ("pruned", "interrupted", "failed", "running"):
        copy(f"all/{status}", status=status)
    copy("all/late", out_of_time=True)
    record_queued(copy("all/queued"), {})
    next(checkpoint_path(copy("all/damaged"), 5).glob("*.safetensors")).write_bytes(b"torn")
    outside = copy("outside")
    (tmp_path / "all/link").symlink_to(outside)
    for name, inner in {"all/a": "checkpoints", "all/b": "checkpoints/step-000000002"}.items():
        shutil.rmtree(copy(name) / "checkpoints")
        (tmp_path / name / inner).parent.mkdir(exist_ok=True)
        (tmp_path / name / inner).symlink_to(outside / inner)
    command = [sys.executable, "-c", HOLD_LOCK, copy("all/live") / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        before = snapshot(tmp_path)
        status = run_command("clean", tmp_path / "all", "--yes")
        holder.kill()
    assert (status, snapshot(tmp_path)) == (1, before)

    train(*JOB, f"init_from={checkpoint_path(outside, 2)}", f"run_dir={tmp_path / 'child'}")
    assert run_command("clean", outside, tmp_path / "child", "--yes") == 0
    assert (saved_steps(outside), saved_steps(tmp_path / "child")) == ([2, 5], [5])


def test_a_finished_run_holds_its_frozen_weights_once(train, tmp_path):
    job = [*SMALL, *EARLY_BEST, "model=mlp", "scheduler=constant", "freeze=[layers.0.*,layers.3.*]"]
    run = train(*job, f"run_dir={tmp_path / 'short'}")
    held = sum(path.stat().st_size for path in run.path.rglob("*.safetensors"))
    assert held < 1.5 * (run.path / "model.safetensors").stat().st_size
    assert run.stored.best_step < 5
    first = weights_of(train(*job, f"trainer.max_steps={run.stored.best_step}").path)
    assert_weights(anyrank.load_model(run, "best"), first)
    run_command("fork", run.path, "--step=2", f"run_dir={tmp_path / 'fork'}")
    assert_identical(tmp_path / "fork", run.path)
    longer = train(*job, "trainer.max_epochs=2", f"run_dir={run.path}")
    assert_identical(run.path, train(*job, "trainer.max_epochs=2").path)
    run_command("clean", run.path, "--yes")
    assert_weights(anyrank.load_model(longer, "best"), first)


def test_a_best_checkpoint_outlasts_final_weights_whose_frozen_part_has_changed(train, tmp_path):
    job = [*SMALL, *EARLY_BEST, "model=mlp", "scheduler=constant", "freeze=[layers.0.*,layers.3.*]"]
    run = train(*job, f"run_dir={tmp_path / 'run'}")
    best = anyrank.load_model(run, "best").state_dict()
    shrinks = "+callbacks.shrinks._target_=exported.ShrinksFrozen"
    longer = train(*job, shrinks, "trainer.max_epochs=2", f"run_dir={run.path}")
    assert longer.stored.best_step == run.stored.best_step
    assert_weights(anyrank.load_model(longer, "best"), best)


def test_the_average_of_an_adapter_holds_no_second_base(train):
    model = ["model=custom", "model._target_=exported.adapted_network"]
    run = train(*SMALL, *model, "trainer.ema=0.5")
    averages, final = load_file(run.path / "ema.safetensors"), weights_of(run.path)
    assert averages and all("lora_" in name for name in averages)
    assert_weights(anyrank.load_model(run, "ema"), final | averages)

"""The best so far is forgotten when what the metric measures changes, and only then."""

import json
import shutil

import pytest

import anyrank
from anyrank.general_util import json_sha256
from tests.support import ANYRANK, TRAIN, assert_identical, run_command
from tests.tables import QUICK, changed, save, trial

NOTE = "Earlier scores no longer compare"


def mislabelled(rows):
    other = {"better": "worse", "worse": "better"}
    return changed(
        rows, "outcome", lambda n, row: row["outcome"] if n % 2 else other[row["outcome"]]
    )


@pytest.fixture
def job(tmp_path):
    """Three epochs of four steps."""
    paths = [f"data.path={save(tmp_path / 'train.csv', trial(128))}"]
    paths += [f"data.val_path={save(tmp_path / 'val.csv', trial(60, seed=1))}"]
    recipe = ["trainer.batch_size=32", "trainer.max_epochs=3", "scheduler=constant"]
    recipe += ["optimizer.lr=0.01", "optimized_metric=val/loss", "trainer.final_weights=best"]
    return [*QUICK, *paths, "data.target=outcome", *recipe]


def fork(parent, *overrides, step=12):
    folder = parent.path.with_name("fork")
    assert run_command("fork", parent.path, "--step", step, f"run_dir={folder}", *overrides) == 0
    return anyrank.load_run(folder)


def assert_scored_as_evaluate_does(run):
    run = anyrank.load_run(run.path)
    assert run.metrics == pytest.approx(run.evaluate())
    assert run.record["best_value"] == run.metrics[run.record["optimized_metric"]]


def forget_scoring(run):
    """Makes its checkpoints those of an earlier release."""
    for path in run.path.glob("checkpoints/step-*/manifest.json"):
        manifest = json.loads(path.read_text())
        del manifest["scoring"], manifest["sha256"]
        path.write_text(json.dumps(manifest | {"sha256": json_sha256(manifest)}))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("epochs", [3, 5])
@pytest.mark.parametrize("what", ["val", "test", "task"])
def test_a_fork_that_measures_otherwise_ends_with_its_own_scores(
    train, job, tmp_path, capsys, what, epochs, is_old
):
    parent = train(*job)
    if is_old:
        forget_scoring(parent)
    noisy = save(tmp_path / "noisy.csv", mislabelled(trial(60, seed=2)))
    change = "task.weight=[9,1]" if what == "task" else f"data.{what}_path={noisy}"
    run = fork(parent, change, "data.allow_changed=true", f"trainer.max_epochs={epochs}")
    assert NOTE in capsys.readouterr().out
    assert run.metrics != parent.metrics
    assert_scored_as_evaluate_does(run)


def test_a_run_that_is_extended_on_a_corrected_file_counts_anew(train, job, tmp_path):
    job += ["scheduler=plateau", "scheduler.patience=0", "trainer.patience=1"]
    first = train(*job)
    rate = [line["lr"] for line in first.history() if "lr" in line][-1]
    save(tmp_path / "val.csv", mislabelled(trial(60, seed=1)))
    run = train(*job, f"run_dir={first.path}", "data.allow_changed=true", "trainer.max_epochs=9")
    assert_scored_as_evaluate_does(run)
    later = [line for line in run.history() if line["step"] > first.record["step"]]
    assert later[0]["lr"] == rate


def test_a_run_that_goes_on_with_fewer_held_out_batches_counts_anew(train, job, tmp_path):
    save(tmp_path / "val.csv", trial(256, seed=1) + mislabelled(trial(256, seed=2)))
    first = train(*job, "trainer.max_eval_batches=1")
    longer = ["trainer.max_eval_batches=null", "trainer.max_epochs=4"]
    assert run_command("resume", first.path, *longer) == 0
    assert_scored_as_evaluate_does(first)


@pytest.mark.slow
def test_a_run_that_goes_on_with_a_corrected_loss_counts_anew(spawn, job, tmp_path):
    source = (
        "from torch.nn import functional as F\ndef loss(x, y): return {} * F.cross_entropy(x, y)\n"
    )
    (tmp_path / "mine.py").write_text(source.format(0.01))
    spawn(*TRAIN, *job, "task=custom", "task._target_=mine.loss", "run_dir=run").finish()
    (tmp_path / "mine.py").write_text(source.format(1))
    assert "mine.py. The best" in spawn(*ANYRANK, "resume", "run", "trainer.max_epochs=4").finish()
    assert json.loads((tmp_path / "run/run.json").read_text())["best_step"] >= 12


def test_another_optimized_metric_holds_although_its_first_attempt_saved_nothing(
    train, job, capsys
):
    first = train(*job, "optimizer.lr=1e-5")
    record = first.record | {"status": "interrupted"}
    record |= {"optimized_metric": "val/acc", "optimized_mode": "max"}
    (first.path / "run.json").write_text(json.dumps(record))
    assert (
        run_command("resume", first.path, "optimized_metric=val/acc", "trainer.max_epochs=5") == 0
    )
    assert "after a change of optimized_metric" in capsys.readouterr().out
    assert_scored_as_evaluate_does(first)


def test_a_fork_with_the_same_measure_and_a_moved_file_keeps_the_best(train, job, tmp_path, capsys):
    save(tmp_path / "val.csv", mislabelled(trial(60, seed=1)))
    parent = train(*job)
    assert parent.record["best_step"] < 12
    moved = shutil.move(tmp_path / "val.csv", tmp_path / "moved.csv")
    run = fork(parent, f"data.val_path={moved}", "optimizer.lr=0.001")
    assert_identical(run.path, parent.path)
    assert NOTE not in capsys.readouterr().out

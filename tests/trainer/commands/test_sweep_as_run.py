"""A sweep's folder in place of a run's."""

import csv
import json
import shutil
import statistics

import pytest
import torch
import yaml
from safetensors.torch import load_file

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.report import report
from tests.support import SMOOTH, run_command, weights_of

JOB = [*SMOOTH, "data.val_fraction=0.3", "optimized_metric=val/loss", "scheduler=constant"]
RATES = (0.001, 0.1)
ERROR = "+metrics.wrong._target_=torchmetrics.classification.MulticlassHammingDistance"
ERROR = [ERROR, "+metrics.wrong.num_classes=10", "+metrics.wrong.average=micro"]


@pytest.fixture
def sweep(reference, tmp_path):
    for lr in RATES:
        for seed in (0, 1):
            run = reference(*JOB, f"optimizer.lr={lr}", f"seed={seed}")
            shutil.copytree(run, tmp_path / "sweep" / f"{lr}-{seed}")
    return tmp_path / "sweep"


def edit(run, **fields):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | fields))


def rows_of(sweep, **options):
    report([sweep], None, **options)
    with (sweep / "report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_it_stands_for_the_best_run_of_the_best_config(sweep, tmp_path, capfd):
    for name, loss in {"0.001-0": 0.1, "0.001-1": 2.0, "0.1-0": 0.6, "0.1-1": 0.5}.items():
        edit(sweep / name, metrics={"val/loss": loss})
    pruned = shutil.copytree(sweep / "0.001-0", sweep / "pruned")
    edit(pruned, status="pruned", metrics={"val/loss": -9.0})
    run_command("export", sweep, "--format=state_dict", "--output", tmp_path / "w.safetensors")
    assert f"Using {sweep / '0.1-1'}," in "".join(capfd.readouterr())
    expected = weights_of(sweep / "0.1-1")
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), expected, atol=0, rtol=0)
    torch.testing.assert_close(anyrank.load_model(sweep).state_dict(), expected, atol=0, rtol=0)
    assert anyrank.load_run(sweep).path == sweep / "0.1-1"
    with pytest.raises(UserError, match="are one run's"):
        anyrank.load_model(sweep, next((pruned / "checkpoints").glob("step-*")))


def test_with_the_best_weights_it_stands_for_the_run_with_the_best_step(train, tmp_path):
    job = [*JOB, "trainer.eval_every=1"]
    runs = [train(*job, f"seed={n}", f"run_dir={tmp_path / 's' / str(n)}") for n in (0, 1)]
    early, late = sorted(runs, key=lambda run: run.stored.best_value)
    edit(late.path, metrics={"val/loss": 0.0})
    assert anyrank.load_run(tmp_path / "s").path == late.path
    output = tmp_path / "w.safetensors"
    run_command(
        "export", tmp_path / "s", "--weights=best", "--format=state_dict", "--output", output
    )
    assert early.stored.best_step < early.stored.step
    plain = train(
        *job, f"seed={early.config['seed']}", f"trainer.max_steps={early.stored.best_step}"
    )
    torch.testing.assert_close(load_file(output), weights_of(plain.path), atol=0, rtol=0)


def test_runs_that_do_not_compare_have_no_best(sweep):
    config = yaml.safe_load((path := sweep / "0.1-0" / "config.yaml").read_text())
    path.write_text(yaml.safe_dump(config | {"data": config["data"] | {"name": "mnist"}}))
    with pytest.raises(UserError, match=r"is the best\. The ranked groups use different data"):
        anyrank.load_run(sweep)
    for run in sweep.iterdir():
        edit(run, status="pruned")
    with pytest.raises(UserError, match=r"is the best\. Nothing is ranked"):
        anyrank.load_run(sweep)


def test_evaluate_adds_a_metric_to_every_run(sweep):
    one = sweep / "0.1-0"
    for other in ("data.test_size=20", "--step=2", "+task.label_smoothing=0.5 task=classification"):
        assert run_command("evaluate", one, *ERROR, *other.split()) == 0
    assert "val/wrong mean" not in rows_of(sweep)[0]

    assert run_command("evaluate", sweep, *ERROR) == 0
    for row in rows_of(sweep):
        accs = [anyrank.load_run(sweep / n).metrics["test/acc"] for n in row["runs"].split(" | ")]
        assert float(row["test/wrong mean"]) == pytest.approx(1 - statistics.mean(accs))
    assert "test/wrong" in report([sweep], None, kind="markdown")

    run_command("resume", one, "trainer.max_epochs=2")
    assert [row["runs"] for row in rows_of(sweep) if not row["test/wrong mean"]] == [one.name]
    (sweep / "0.001-0" / "model.safetensors").unlink()
    assert run_command("evaluate", sweep, *ERROR) == 2
    assert all(row["test/wrong mean"] for row in rows_of(sweep))


def test_init_from_asks_for_one_of_its_runs(sweep, train):
    with pytest.raises(UserError, match="Name one of the runs in it"):
        train(*JOB, f"init_from={sweep}")

"""Training on a table, and what can be done with the run."""

import datetime
import json
import math
import shutil
import statistics
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import anyrank
from anyrank.data.order import Shuffled
from anyrank.general_util.errors import UserError
from anyrank.models.mlp import MLP
from anyrank.trainer.runs.stored_run import open_run
from tests.support import ANYRANK, assert_identical, extended, run_command, weights_of
from tests.tables import QUICK, changed, load, read, save, trial

ROWS, NEW = trial(), trial(30, seed=1)
COST = ["data.target=cost", "data.drop=outcome"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return save(tmp_path_factory.mktemp("table") / "trial.csv", ROWS)


@pytest.fixture(scope="module")
def regression(table):
    given = [*QUICK, *COST, f"data.path={table}", f"run_dir={table.parent / 'run'}"]
    metric = "+metrics.theirs._target_=torchmetrics.MeanAbsoluteError"
    return anyrank.train([*given, "trainer.batch_size=16", "scheduler=constant", metric])


@pytest.fixture
def predict(tmp_path):
    def rows_of(run, source, *overrides):
        source = save(tmp_path / "new.csv", source) if isinstance(source, list) else source
        run_command(
            "predict", run.path, source, *overrides, "--output", tmp_path / "p.csv", "--device=cpu"
        )
        return read(tmp_path / "p.csv")

    return rows_of


@pytest.fixture
def evaluate(capsys):
    def metrics_of(run, *overrides):
        assert run_command("evaluate", run.path, "trainer.device=cpu", *overrides) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return metrics_of


def errors_of(predictions, rows, column="cost"):
    return [
        float(found[column]) - row[column] for found, row in zip(predictions, rows, strict=True)
    ]


def test_a_regression_is_the_plain_loop_on_a_standardised_target(regression, table):
    splits, info = load(table, *COST)
    inputs, costs = splits["train"].inputs, [ROWS[n]["cost"] for n in splits["train"].indices]
    mean, std = statistics.mean(costs), statistics.pstdev(costs)
    targets = torch.tensor([[(cost - mean) / std] for cost in costs])
    torch.manual_seed(0)
    model, losses = MLP(inputs.shape[1], 1, [4, 5]), []
    optimizer = torch.optim.AdamW(model.parameters(), regression.config["optimizer"]["lr"])
    for epoch in torch.from_numpy(Shuffled(108, 0).at(0, 216)).split(108):
        for batch in epoch.split(16):
            (loss := F.mse_loss(model(inputs[batch]), targets[batch])).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses += [loss.item() * std**2] * len(batch)
    torch.testing.assert_close(weights_of(regression.path), model.state_dict(), atol=1e-4, rtol=0)
    logged = [line["train/loss"] for line in regression.history() if "train/loss" in line]
    assert logged[0] == pytest.approx(statistics.mean(losses[:108]), rel=1e-4)
    lines = (regression.path / "train.log").read_text()
    assert [lines.count(f"Column {name!r}: ") for name in ROWS[0]] == [1] * 7
    assert "Training on 108 samples, and holding out 12 as val" in lines
    assert regression.record["data"]["table"] == info.table


def test_a_regression_is_reported_and_predicted_in_the_targets_units(regression, predict):
    predictions = predict(regression, Path("val"))
    errors = errors_of(predictions, [ROWS[int(found["input"])] for found in predictions])
    squared, absolute = statistics.mean(e * e for e in errors), statistics.mean(map(abs, errors))
    expected = {"loss": squared, "rmse": squared**0.5, "mae": absolute, "theirs": absolute}
    assert {n: regression.metrics[f"val/{n}"] for n in expected} == pytest.approx(expected, 1e-4)


@pytest.mark.extended
def test_a_huber_loss_and_several_targets_are_in_their_own_units_too(train, table, predict):
    given = [*QUICK, f"data.path={table}", f"data.test_path={save(table.with_name('n.csv'), NEW)}"]
    run = train(*given, *COST, "task=regression", "+task.loss=huber", "+task.delta=900")
    errors = torch.tensor(errors_of(predict(run, NEW), NEW))
    expected = F.huber_loss(errors, torch.zeros(30), delta=900).item()
    assert run.metrics["test/loss"] == pytest.approx(expected, 1e-4)
    run = train(*given, "data.target=[cost,income]")
    for number, column in enumerate(("cost", "income")):
        expected = statistics.mean(map(abs, errors_of(predict(run, NEW), NEW, column)))
        assert run.metrics[f"test/mae_{number}"] == pytest.approx(expected, 1e-4)


def test_predict_takes_any_columns_order_and_unseen_categories(regression, predict, tmp_path):
    expected = predict(regression, NEW)
    shuffled = [
        {"id": "x", **{k.upper(): row[k] for k in reversed(row) if k != "cost"}} for row in NEW
    ]
    assert predict(regression, shuffled) == expected
    costs = [float(found["cost"]) for found in expected]
    assert [float(found["cost"]) for found in predict(regression, NEW[::-1])] == pytest.approx(
        costs[::-1]
    )
    # Alone, this row shows nothing about its columns' kinds.
    odd = NEW[0] | {"age": "", "country": "7", "enrolled": ""}
    assert predict(regression, [odd]) == predict(regression, [odd | {"country": "XX"}])
    commas = changed(NEW, "income", lambda _, row: str(row["income"]).replace(".", ","))
    with pytest.raises(UserError, match=r"data\.decimal=comma"):
        predict(regression, commas)
    assert predict(regression, commas, "data.decimal=comma") == expected
    with pytest.raises(UserError, match="has no column 'age'"):
        predict(regression, [{k: v for k, v in NEW[0].items() if k != "age"}])


@pytest.mark.parametrize(("column", "cell"), [("income", ""), ("country", "XX")])
def test_a_lost_column_is_refused_but_not_a_few_such_rows(
    column, cell, regression, predict, evaluate, tmp_path, capsys
):
    rows = changed(NEW, column, lambda *_: cell)
    with pytest.raises(UserError, match=f"all 30 rows .* the column '{column}'"):
        predict(regression, rows)
    assert len(predict(regression, rows[:3])) == 3
    assert len(predict(regression, [*rows, NEW[0]])) == 31
    assert len(predict(regression, rows, "data.allow_changed=true")) == 30
    other = f"data.path={tmp_path / 'new.csv'}"
    assert run_command("evaluate", regression.path, other) == 2
    assert f"the column '{column}'" in capsys.readouterr().err
    assert evaluate(regression, other, "data.allow_changed=true")["test/count"] == 30


def test_rows_of_units_and_totals_get_no_prediction(regression, predict):
    blank, rows = dict.fromkeys(["id", *NEW[0]], ""), changed(NEW, "id", lambda n, _: n)
    totals = blank | {"id": "Total", "income": sum(row["income"] for row in NEW)}
    found = predict(regression, [blank | {"age": "-", "income": "-"}, *rows, totals])
    assert [int(row["input"]) for row in found] == list(range(1, 31))
    assert len(predict(regression, [blank | {"id": 99, "age": "-"}, *rows])) == 31


def test_dates_are_read_as_pandas_writes_them_into_json(regression, predict, tmp_path):
    rows = changed(NEW, "enrolled", lambda _, row: pd.Timestamp(row["enrolled"]).value // 10**6)
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert predict(regression, tmp_path / "new.jsonl") == predict(regression, NEW)


def test_predictions_are_numbered_as_the_rows_of_their_file(regression, predict):
    predictions = predict(regression, [NEW[0], dict.fromkeys(NEW[0], ""), NEW[1]])
    assert [row["input"] for row in predictions] == ["0", "2"]


def test_a_shortened_test_set_keeps_the_numbers_of_its_rows(train, predict, tmp_path):
    held_out = save(tmp_path / "test.csv", [dict.fromkeys(NEW[0], ""), *NEW])
    given = [*QUICK, f"data.path={save(tmp_path / 't.csv', ROWS)}", "data.target=cost"]
    run = train(*given, f"data.test_path={held_out}", "data.test_size=10")
    expected = {row["input"]: float(row["cost"]) for row in predict(run, held_out)}
    found = {row["input"]: float(row["cost"]) for row in predict(run, "test")}
    assert len(found) == 10
    assert found == pytest.approx({number: expected.get(number) for number in found}, rel=1e-5)


def test_classes_are_learned_by_name_and_stay_text(train, predict, tmp_path):
    names = {"better": "=1+1", "worse": "@x\u200dy"}
    rows = changed(ROWS, "outcome", lambda _, row: names[row["outcome"]])
    rows = changed(rows, "rich", lambda _, row: row["income"] > 5000)
    given = [*QUICK, f"data.path={save(tmp_path / 't.csv', rows)}", "trainer.max_epochs=10"]
    given += ["trainer.batch_size=16"]
    wanted = [f"'{names[row['outcome']]}" for row in NEW]
    for overrides, column in (
        (["data.target=outcome", "data.drop=rich"], "label"),
        (["data.target=outcome", "data.drop=rich", "task=binary"], "label"),
        (["data.target=[rich,outcome]"], "outcome"),
    ):
        predictions = predict(train(*given, *overrides), NEW)
        assert sum(p[column] == name for p, name in zip(predictions, wanted, strict=True)) >= 27


def test_evaluate_takes_another_file(regression, evaluate, predict, table, tmp_path):
    assert evaluate(regression) == regression.metrics
    moved = shutil.copy(table, tmp_path / "moved.csv")
    assert evaluate(regression, f"data.path={moved}") == regression.metrics
    expected = statistics.mean(map(abs, errors_of(predict(regression, NEW), NEW)))
    for key in ("path", "test_path"):
        metrics = evaluate(regression, f"data.{key}={tmp_path / 'new.csv'}")
        assert (metrics["test/count"], metrics["test/mae"]) == (30, pytest.approx(expected, 1e-4))


def prepared(row, entry):
    """docs/reference/commands.md, for an entry of the export's inputs."""
    cell, how = row[entry["column"]], entry["as"]
    if how in ("category", "other"):
        number = entry["categories"].index(cell) + 1 if cell in entry["categories"] else 0
        return number if how == "category" else number == 0
    if how in ("equals", "is_missing"):
        return cell == entry.get("category", "")
    if cell == "":
        return 0
    if "unit" in entry:
        cell = (cell - datetime.date(1970, 1, 1)).total_seconds()
    if how == "standardised":
        return (cell - entry["mean"]) / entry["std"]
    return getattr(math, how)(2 * math.pi * cell / entry["period"])


@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_an_export_says_enough_to_be_used_without_anyrank(model, train, table, predict, tmp_path):
    run = train(*QUICK, *COST, f"data.path={table}", f"model={model}")
    rows = [*NEW, NEW[0] | {"country": "XX"}]
    run_command("export", run.path, "--format=pt2", "--output", tmp_path / "m.pt2")
    described = json.loads((tmp_path / "m.pt2.columns.json").read_text())
    inputs = torch.tensor([[prepared(row, entry) for entry in described["inputs"]] for row in rows])
    (output,) = described["outputs"]
    costs = torch.export.load(tmp_path / "m.pt2").module()(inputs) * output["std"] + output["mean"]
    expected = [float(found["cost"]) for found in predict(run, rows)]
    assert costs.flatten().tolist() == pytest.approx(expected, 1e-6)


def test_a_run_keeps_what_it_has_fitted(train, capsys, tmp_path):
    path = save(tmp_path / "t.csv", ROWS)
    given = [*QUICK, *COST, f"data.path={path}", "scheduler=constant"]
    whole, run = train(*given), train(*given, "trainer.max_epochs=1")
    save(path, ROWS, delimiter=";")
    assert_identical(train(*given, f"run_dir={run.path}").path, whole.path)
    save(path, changed(ROWS, "country", lambda n, row: "AA" if n < 9 else row["country"]))
    longer = [*given, f"run_dir={run.path}", "trainer.max_epochs=3"]
    with pytest.raises(UserError, match="the data has changed"):
        train(*longer)
    assert run_command("evaluate", run.path, "trainer.device=cpu") == 2
    assert "has changed since the run" in capsys.readouterr().err
    inputs = train(*longer, "data.allow_changed=true").record["data"]["table"]["inputs"]
    assert inputs == whole.record["data"]["table"]["inputs"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.target=null", "data.target=COLUMN"),
        ("data.drop=agee", "Did you mean age"),
        ("data.drop=outcome", "both name 'outcome'"),
        ("data.target=[outcome,cost]", "must all be amounts"),
        ("data.target=country task=binary", "needs two classes"),
        ("task=regression", "cannot be read as one of its numbers"),
        ("data.target=cost task=classification", "120 classes in 120 rows"),
        ("data.val_path={table} data.folds=2 data.fold=0", "val split of its own"),
        ("data.transform._target_=torch.nn.Identity", "takes no data.transform"),
        ("data.batch_transform._target_=torch.nn.Identity", "category_sizes"),
    ],
)
def test_settings_that_would_mislead_are_refused(overrides, message, table):
    with pytest.raises(UserError, match=message):
        load(table, *overrides.format(table=table).split())


def test_the_training_file_is_refused_as_test(train, table):
    with pytest.raises(UserError, match="overlaps the training set"):
        train(*QUICK, f"data.path={table}", "data.target=outcome", f"data.test_path={table}")


def assert_close(folder, reference):
    assert open_run(folder).metrics == pytest.approx(reference.metrics, 1e-4)
    torch.testing.assert_close(weights_of(folder), weights_of(reference.path), atol=1e-5, rtol=0)


ENGINES = {
    "fsdp": ["engine=fsdp"],
    "zero": ["engine=deepspeed", "engine.zero_stage=3"],
    "pipeline": ["dist.pipeline_parallel=2"],
    "tensor": ["dist.tensor_parallel=2"],
    "bitwise": ["trainer.bitwise=true", "trainer.micro_batch_size=16"],
}


@pytest.mark.slow
@pytest.mark.parametrize("engines", [extended({"ddp": []}), extended(ENGINES)], ids=["ddp", "all"])
def test_two_ranks_learn_the_same(engines, train, table, on_ranks, tmp_path):
    given = [*QUICK, *COST, f"data.path={table}", "optimizer=sgd", "optimizer.lr=0.01"]
    jobs = {name: [*given, *keys] for name, keys in engines.items()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    reference = train(*given)
    for name in jobs:
        assert_close(tmp_path / name, reference)


@pytest.mark.gpu
def test_a_gpu_learns_and_predicts_the_same(train, table, tmp_path):
    given = [*QUICK, *COST, f"data.path={table}", "optimizer=sgd", "optimizer.lr=0.01"]
    given += ["+metrics.theirs._target_=torchmetrics.MeanAbsoluteError"]
    run = train(*given, "trainer.device=cuda")
    assert_close(run.path, train(*given))
    for device in ("cpu", "cuda"):
        run_command("predict", run.path, table, "--output", tmp_path / device, "--device", device)
    costs = [[float(found["cost"]) for found in read(tmp_path / name)] for name in ("cpu", "cuda")]
    assert costs[0] == pytest.approx(costs[1], 1e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_steps_can_be_run_again(regression, table, spawn):
    replayed = spawn(*ANYRANK, "replay", regression.path, "--step", 7).finish().splitlines()[-1]
    result = json.loads(replayed)
    assert result["matches_log"]
    assert statistics.mean(result["sample_losses"]) == pytest.approx(result["loss"], 1e-4)
    fork = [*ANYRANK, "fork", regression.path, "--step", 7]
    assert "Finished at step 14" in spawn(*fork, "run_dir=a", "optimizer.lr=0.001").finish()
    assert "overlap" in spawn(*fork, "run_dir=b", "data.folds=5", "data.fold=1").finish(2)
    assert "cannot change" in spawn(*fork, "run_dir=c", "data.drop=[outcome,age]").finish(2)
    spawn(*ANYRANK, "verify", *QUICK, *COST, f"data.path={table}").finish()

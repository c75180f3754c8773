"""model=tabular: its members' losses, its scaling, its recipe, and the promises of any model."""

import random

import pytest
import torch
from torch.nn import functional as F

import anyrank
from anyrank.trainer.config.recipe import with_recipe
from tests.support import assert_agree, assert_identical, config_of, extended, run_command
from tests.tables import changed, load, read, save, trial

TABULAR = ["data=table", "model=tabular", "trainer.plot=false", "trainer.device=cpu"]
SMALL = ["model.widths=[16]", "model.members=3"]
COST, OUTCOME = ["data.target=cost", "data.drop=outcome"], ["data.target=outcome", "data.drop=cost"]
PLAIN_SGD = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0"]
PLAIN_SGD += ["optimizer.nesterov=false", "scheduler=constant", "model.dropout=0"]
PLAIN_SGD += ["model.column_dropout=0"]


@pytest.fixture
def table(tmp_path):
    return [*TABULAR, *SMALL, f"data.path={save(tmp_path / 'trial.csv', trial())}"]


def spread(outputs, targets):
    """It compares samples, so it must see one member at a time."""
    return (outputs - targets).var()


class OwnTask(anyrank.Task):
    def step(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


def stepped_once(train, table, keys):
    """The starting model with all samples, and the gradient that anyrank's first step took."""
    keys = [*table, *PLAIN_SGD, "data.val_fraction=0", "trainer.batch_size=120", *keys]
    before, after = (
        anyrank.load_model(train(*keys, "trainer.max_steps=1", f"optimizer.lr={rate}"))
        for rate in (0, 1)
    )
    data_keys = [key for key in keys if key.startswith(("data.", "task=b", "model="))]
    samples = load(table[-1].partition("=")[2], *data_keys)[0]["train"]
    gradients = [a - b for a, b in zip(before.parameters(), after.parameters(), strict=True)]
    return before, samples.inputs, samples.targets, gradients


@pytest.mark.parametrize(
    ("keys", "loss"),
    [
        (
            [*OUTCOME, "task=classification", "+task.weight=[1,5]", "trainer.micro_batch_size=50"],
            lambda outputs, targets: F.cross_entropy(outputs, targets, torch.tensor([1.0, 5])),
        ),
        (["data.target=[cost,income]", "data.drop=outcome"], F.mse_loss),
        ([*COST, "task=custom", f"task._target_={__name__}.spread"], spread),
        extended([*OUTCOME, "task=binary"], F.binary_cross_entropy_with_logits),
        extended([*COST, "task=custom", "task._target_=torch.nn.L1Loss"], F.l1_loss),
    ],
)
def test_each_member_has_its_own_loss(train, table, keys, loss):
    model, inputs, targets, gradients = stepped_once(train, table, keys)
    members = model(inputs, each_member=True).unbind(1)
    (sum(loss(outputs, targets) for outputs in members) / 3).backward()
    torch.testing.assert_close(gradients, [p.grad for p in model.parameters()], atol=1e-5, rtol=0)


def test_a_task_of_ones_own_gets_the_ensembles_answer(train, table):
    keys = [*COST, "task=custom", f"task._target_={__name__}.OwnTask"]
    model, inputs, targets, gradients = stepped_once(train, table, keys)
    F.mse_loss(model(inputs, each_member=True).mean(1), targets).backward()
    torch.testing.assert_close(gradients, [p.grad for p in model.parameters()], atol=1e-5, rtol=0)


@pytest.mark.parametrize("outputs", [1, 3])
def test_classes_get_the_mean_of_the_members_probabilities(outputs):
    from anyrank.models.tabular import Tabular

    model, inputs = Tabular(2, outputs, class_names=["a", "b"]).eval(), torch.randn(5, 2)
    chances = torch.sigmoid if outputs == 1 else lambda logits: logits.softmax(-1)
    expected = chances(model(inputs, each_member=True)).mean(1)
    torch.testing.assert_close(chances(model(inputs)), expected)


def test_an_outlier_does_not_crush_a_column(train, tmp_path):
    draws = random.Random(0)
    rows = [{"x": (x := round(draws.uniform(0, 1), 4)), "y": x > 0.5} for _ in range(200)]
    rows = changed(rows, "x", lambda number, row: 1e15 if number % 40 == 0 else row["x"])
    run = train(
        *TABULAR,
        *SMALL,
        f"data.path={save(tmp_path / 'a.csv', rows)}",
        "data.target=y",
        "trainer.max_epochs=20",
    )
    assert run.metrics["val/acc"] >= 0.9


def test_the_batch_and_the_length_follow_the_rows_unless_they_are_set():
    def recipe(rows, *keys):
        trainer = with_recipe(config_of(*TABULAR, *keys), rows)["trainer"]
        return trainer["batch_size"], trainer["max_epochs"]

    assert [recipe(rows) for rows in (500, 50_000, 5_000_000)] == [(64, 53), (896, 25), (4096, 11)]
    assert recipe(500, "trainer.batch_size=7", "trainer.max_epochs=3") == (7, 3)
    assert recipe(500, "trainer.max_steps=5", "trainer.micro_batch_size=100") == (100, None)


def test_val_chooses_the_weights_and_a_test_set_never_does(train, table, tmp_path):
    noise = changed(trial(), "outcome", lambda number, _: random.Random(number).choice("ab"))
    other = changed(trial(30, seed=1), "outcome", lambda number, _: "ab"[number % 2])
    keys = [*table, *OUTCOME, f"data.path={save(tmp_path / 'noise.csv', noise)}"]
    keys += [f"data.test_path={save(tmp_path / 'test.csv', other)}", "trainer.max_epochs=10"]
    run = train(*keys)
    best = min(
        (line for line in run.history() if "val/loss" in line), key=lambda at: at["val/loss"]
    )
    assert run.record["final_step"] == best["step"] < run.record["step"]
    assert run.metrics["test/loss"] == best["test/loss"]
    assert (run.config["trainer"]["batch_size"], run.record["choices"]["batch_size"]) == (
        "auto",
        32,
    )
    assert len(train(*keys, f"run_dir={run.path}").record["attempts"]) == 1
    for key in ("data.val_fraction=0", "optimized_metric=test/loss"):
        record = train(*keys, key).record
        assert record["final_step"] == record["step"]


def test_resuming_and_a_second_rank_change_nothing(train, on_ranks, table, tmp_path):
    test = save(tmp_path / "test.csv", trial(30, seed=1))
    keys = [*table, *OUTCOME, f"data.test_path={test}", "scheduler=constant"]
    whole = train(*keys, "trainer.max_epochs=4")
    paused = train(*keys, "trainer.max_epochs=2")
    assert_identical(
        train(*keys, "trainer.max_epochs=4", f"run_dir={paused.path}").path, whole.path
    )
    keys += ["trainer.max_epochs=1", "trainer.micro_batch_size=8"]
    assert on_ranks(2, {"two": keys}) == {"two": None}
    assert_agree(tmp_path / "two", train(*keys).path, world_size=2, tolerance=1e-4)


def test_init_from_keeps_the_knots(train, table, tmp_path):
    first = train(*table, *COST, "trainer.max_epochs=1")
    later = changed(trial(seed=2), "income", lambda _, row: 3 * row["income"])
    keys = [f"data.path={save(tmp_path / 'later.csv', later)}", f"init_from={first.path}"]
    second = train(*table, *COST, "trainer.max_epochs=1", *keys, "optimizer.lr=0")
    for run in (first, second):
        run_command("predict", run.path, tmp_path / "later.csv", "--output", f"{run.path}.csv")
    assert read(tmp_path / "run0.csv") == read(tmp_path / "run1.csv")


@pytest.mark.parametrize(
    ("dropped", "kind"),
    [
        ("", "pt2"),
        extended("", "onnx"),
        extended("country,city,", "onnx"),
        extended("age,income,enrolled,", "onnx"),
    ],
)
def test_exports_pass_their_check(train, table, tmp_path, dropped, kind):
    pytest.importorskip("onnxruntime") if kind == "onnx" else None
    run = train(*table, *OUTCOME, f"data.drop=[{dropped}cost]", "trainer.max_epochs=1")
    assert not run_command("export", run.path, "--format", kind, "--output", tmp_path / f"m.{kind}")

"""The built-in metrics equal scikit-learn's, and the baseline equals its dummy's."""

import csv
import random
import re
from concurrent.futures import ThreadPoolExecutor

import lab
import numpy as np
import pytest
import scored
import torch
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F

from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.stored_run import open_run
from anyrank.trainer.tasks import metrics as built_in
from tests.plain import PLAIN, assert_has_weights, own, plain_loop, whole
from tests.support import SMOOTH, run_command, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ("balanced_acc", "f1", "auroc", "ap", "r2")
CUSTOM = "task=custom task._target_="
CASES = {
    "two": ("two", "task=classification"),
    "classes": ("classes", "task=classification data.num_classes=4"),
    "ignored": ("ignored", "task=classification data.num_classes=4"),
    "logit": ("logit", "task=binary"),
    "no_positives": ("none", "task=binary task.weight=balanced optimized_metric=val/acc"),
    "labels": ("labels", "task=binary"),
    "amounts": ("amounts", "task=regression optimized_metric=val/r2"),
    "torchs_loss": ("ignored", f"{CUSTOM}torch.nn.CrossEntropyLoss data.num_classes=4"),
    "own_probabilities": ("labels", f"{CUSTOM}scored.squashed_error trainer.eval_batch_size=1"),
}


def echoing(case, *more):
    kind, options = CASES[case]
    splits = ["data.train", "data.val.first", "data.test"]
    return [
        *[*PLAIN, "optimizer.lr=0", "trainer.max_steps=1", "trainer.eval_batch_size=7"],
        *["model=custom", "model._target_=scored.echo", "data=custom", "data.allow_overlap=true"],
        *[f"++{split}._target_=scored.samples" for split in splits],
        *[f"+{split}.kind={kind}" for split in splits],
        *["optimized_metric=val/first/f1", *options.replace("val/", "val/first/").split(), *more],
    ]


def of_columns(truth, scores, said):
    """Means over the columns for which each is defined."""
    columns = [each for each in zip(truth.T, scores.T, said.T, strict=True) if each[0].any()]
    values = {
        "balanced_acc": [sk.balanced_accuracy_score(y, guess) for y, _, guess in columns],
        "f1": [sk.f1_score(y, guess) for y, _, guess in columns],
        "auroc": [sk.roc_auc_score(y, score) for y, score, _ in columns],
        "ap": [sk.average_precision_score(y, score) for y, score, _ in columns],
    }
    return {name: np.mean(numbers) for name, numbers in values.items() if numbers}


def expected(case):
    logits, targets = scored.samples(CASES[case][0]).tensors
    if case == "amounts":
        return {"r2": sk.r2_score(targets.double(), logits.double())}
    if targets.is_floating_point():
        return of_columns(targets.numpy() > 0, logits.sigmoid().numpy(), logits.numpy() > 0)
    scores, labels = logits[targets >= 0].softmax(1).numpy(), targets[targets >= 0].numpy()
    guesses, classes = scores.argmax(1), [1] if case == "two" else [0, 1, 2, 3]
    values = of_columns(labels[:, None] == classes, scores[:, classes], guesses[:, None] == classes)
    values["balanced_acc"] = sk.balanced_accuracy_score(labels, guesses)
    values["f1"] = sk.f1_score(labels, guesses, average="binary" if case == "two" else "macro")
    return values


def among(values, prefix):
    return {name: values[prefix + name] for name in NAMES if prefix + name in values}


@pytest.mark.parametrize("case", CASES)
def test_they_equal_scikit_learns(train, case):
    run = train(*echoing(case, "trainer.ema=0.5"))
    for prefix in ("val/first/", "val/first/ema_", "test/"):
        assert among(run.metrics, prefix) == pytest.approx(expected(case), abs=1e-12)
    assert run.record["optimized_mode"] == "max"


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (3, ""),
        pytest.param(2, "engine=pipeline dist.pipeline_parallel=2", marks=pytest.mark.extended),
    ],
)
def test_ranks_change_neither_them_nor_the_baseline(on_ranks, tmp_path, table, train, ranks, more):
    cases = ("ignored", "labels", "amounts")
    jobs = {case: echoing(case, *more.split()) for case in cases}
    assert not any(on_ranks(ranks, jobs | {"table": [*table, *more.split()]}).values())
    for case in cases:
        found = among(open_run(tmp_path / case).metrics, "test/")
        assert found == pytest.approx(expected(case), abs=1e-12)
    baseline = open_run(tmp_path / "table").record["baseline"]
    assert baseline == pytest.approx(train(*table).record["baseline"])


def test_an_undefined_one_cannot_be_optimized_and_is_never_zero(train):
    with pytest.raises(UserError, match="val/first/auroc is undefined"):
        train(*echoing("no_positives", "optimized_metric=val/first/auroc"))
    theirs = "+metrics.auroc={_target_:torchmetrics.AUROC,task:binary}"
    assert "test/auroc" not in train(*echoing("no_positives", theirs)).metrics


def test_beyond_the_limit_only_those_from_counts_remain(train, monkeypatch):
    monkeypatch.setattr(built_in, "MAX_SCORES", 100)
    wanted = {name: expected("classes")[name] for name in ("f1", "balanced_acc")}
    assert among(train(*echoing("classes")).metrics, "test/") == pytest.approx(wanted)


def write_table(path, size, seed):
    """A rare class that sorts first, which x only hints at, and an amount with a large mean."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    labels = np.where(x + 3 * rng.normal(size=size) > 4.5, "fraud", "ok")
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("x", "label", "amount"), *zip(x, labels, 1e9 + x, strict=True)]
        )
    return labels == "fraud", 1e9 + x


@pytest.fixture
def table(tmp_path):
    write_table(tmp_path / "train.csv", 300, 0), write_table(tmp_path / "val.csv", 101, 1)
    return [
        *["data=table", "model=mlp", "data.target=label", "data.drop=amount"],
        *[f"data.path={tmp_path}/train.csv", f"data.val_path={tmp_path}/val.csv"],
        *["trainer.max_epochs=3", "trainer.batch_size=64", "optimizer.lr=0.01"],
        *["trainer.device=cpu", "trainer.precision=fp32", "trainer.plot=false"],
    ]


@pytest.mark.parametrize("task", ["auto", "binary"])
def test_a_table_gets_its_rare_class_scored_beside_a_baseline(train, table, tmp_path, capsys, task):
    run, output = train(*table, f"task={task}"), capsys.readouterr().out
    share = write_table(tmp_path / "same.csv", 300, 0)[0].mean()
    truth = write_table(tmp_path / "same.csv", 101, 1)[0]
    wanted = {"acc": 1 - truth.mean(), "loss": sk.log_loss(truth, np.full(101, share))}
    wanted |= {"balanced_acc": 0.5, "f1": 0, "auroc": 0.5, "ap": truth.mean()}
    assert run.record["baseline"] == pytest.approx({f"val/{n}": wanted[n] for n in wanted}, 1e-5)
    assert re.search("val/acc.*no better than the baseline", output)
    assert not re.search("epoch.*auroc", output)
    run_command("predict", run.path, tmp_path / "val.csv", "--output", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    scores = np.array([[float(row["probability_fraud"])] for row in rows])
    wanted = of_columns(truth[:, None], scores, scores > 0.5)
    assert among(run.metrics, "val/") == pytest.approx(wanted)


@pytest.mark.parametrize("weights", ["task.weight=[1,20]", "+task.pos_weight=20"])
def test_a_binary_tasks_weight_goes_to_the_positive_class(train, tmp_path, weights):
    rows = [{"x": n % 17, "y": "ok" if n % 5 else "fraud"} for n in range(60)]
    (path := tmp_path / "rows.csv").write_text(
        "x,y\n" + "".join(f"{r['x']},{r['y']}\n" for r in rows)
    )
    table = "data=table", "model=mlp", "data.target=y", f"data.path={path}", "data.val_fraction=0"
    run = train(*table, "task=binary", weights, "optimizer.lr=0.01", "trainer.plot=false")
    # A fifth of the rows with 20 times the weight is five sixths of it.
    assert np.mean([row["probability_fraud"] for row in run.predict(rows)]) > 0.7


def test_amounts_are_compared_with_the_training_mean(train, table, tmp_path, capsys):
    run = train(*table, "data.target=amount", "data.drop=label")
    mean = write_table(tmp_path / "same.csv", 300, 0)[1].mean()
    amounts = write_table(tmp_path / "same.csv", 101, 1)[1]
    baseline = run.record["baseline"]
    assert baseline["val/r2"] == pytest.approx(sk.r2_score(amounts, [mean] * 101), abs=1e-5)
    assert baseline["val/mae"] == pytest.approx(np.abs(amounts - mean).mean(), 1e-5)
    r2 = 1 - run.metrics["val/rmse"] ** 2 / amounts.var()
    assert run.metrics["val/r2"] == pytest.approx(r2, abs=1e-5)
    assert "no better" not in capsys.readouterr().out


def test_a_users_metric_sees_small_errors_in_large_amounts(train, table):
    error = "+metrics.error._target_=torchmetrics.MeanAbsoluteError"
    run = train(*table, "data.target=amount", "data.drop=label", error)
    assert run.metrics["val/error"] == pytest.approx(run.metrics["val/mae"], rel=1e-4)


def test_a_users_metric_replaces_the_one_of_its_name(train, table):
    run = train(*table, "+metrics.f1={_target_:torchmetrics.F1Score,task:binary}")
    assert run.metrics["val/f1"] > 0.9  # That of the common class, which is class 1.
    assert "val/auroc" in run.metrics and "val/f1" not in run.record["baseline"]


def balanced(labels):
    weights = compute_class_weight("balanced", classes=np.unique(labels), y=labels.numpy())
    return torch.tensor(weights).float()


@pytest.mark.parametrize(
    ("model", "data", "more"),
    [
        ("Small", "Table", "task.weight=balanced"),
        ("Small", "Partly", "task.weight=[0.5,4,1]"),
        ("number", "Flag", "task.weight=balanced"),
        ("number", "Flag", "task=binary +task.weight=[0.5,4]"),
        ("Small", "Flags", "task=binary task.weight=balanced"),
    ],
)
def test_weighted_classes_train_as_in_a_plain_loop(train, model, data, more):
    dataset = getattr(lab, data)()
    columns = whole(dataset)[1].reshape(len(dataset), -1).long().T
    weights = torch.stack([balanced(labels[labels >= 0]) for labels in columns])
    weights = weights if "balanced" in more else torch.tensor([[0.5, 4, 1]])

    def loss_of(model, batch):
        outputs, targets = model(batch[0]), batch[1]
        if data in ("Table", "Partly"):
            return F.cross_entropy(outputs, targets, weights[0])
        each = torch.where(targets > 0, weights[:, 1], weights[:, 0])
        terms = F.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")
        return (terms * each).sum() / each.sum()

    run, wanted = (
        train(*own(model, data, *more.split())),
        plain_loop(getattr(lab, model), dataset, loss_of),
    )
    assert_has_weights(run.path, wanted)
    assert run.metrics["test/loss"] == pytest.approx(loss_of(wanted, whole(dataset)).item(), 1e-5)


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [
        ("Amounts", "task.weight=balanced", "no effect on task=regression"),
        ("Table", "task.weight=even", "a list, or balanced"),
        ("Table", "task.weight=[1,2,3,4]", "one weight per class"),
        ("Flags", "task=binary task.weight=[1,2,3]", "a pair for each label"),
    ],
)
def test_weights_that_do_not_fit_are_refused(train, data, more, message):
    with pytest.raises(UserError, match=message):
        train(*own("Small", data, *more.split()))


def test_python_evaluates_with_the_runs_weights_and_leaves_no_trace(train, table, tmp_path, capsys):
    run = train(*table, "task.weight=balanced", "trainer.deterministic=true")
    assert run.record["optimized_metric"] == "val/balanced_acc"
    assert run.record["baseline"]["val/loss"] == pytest.approx(np.log(2), abs=1e-3)
    # The same rows as other data: weights from their own classes would give another loss.
    other = [f"data.path={tmp_path}/val.csv", "data.val_path=null", "trainer.threads=3"]

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return generators, random.getstate(), settings, snapshot(run.path)

    before, _ = state(), capsys.readouterr()
    with ThreadPoolExecutor(2) as pool:
        same, moved = pool.map(run.evaluate, [[], other])
    assert same == run.metrics
    assert moved == pytest.approx({key.replace("val", "test"): same[key] for key in same})
    assert (state(), *capsys.readouterr()) == (before, "", "")
    with pytest.raises(UserError, match=r"dist\.nproc has no effect"):
        run.evaluate(["dist.nproc=2"])


@pytest.mark.extended
def test_tensor_ranks_count_each_sample_once(on_ranks, tmp_path, train):
    job = [*SMOOTH, "+model.dropout=0.0", "optimized_metric=test/ap", "task.weight=balanced"]
    split = ["dist.tensor_parallel=2", "tensor_plan.column=[6]", "tensor_plan.row=[9]"]
    assert on_ranks(2, {"split": [*job, *split]}) == {"split": None}
    run, alone = open_run(tmp_path / "split"), train(*job)
    assert run.metrics == pytest.approx(alone.metrics, abs=1e-4)
    assert run.record["baseline"] == pytest.approx(alone.record["baseline"])

"""Each loss equals torch's own over the whole batch, although micro-batches of 3 cut it."""

import re
from functools import partial

import lab
import pytest
import torch
import torchmetrics.functional as measures
from torch.nn import functional as F
from torch.utils.data import default_collate

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.general_util.seeding import Stream, derive
from tests.plain import assert_has_weights, masked_reference, own, plain_loop, whole
from tests.support import SMALL, assert_identical, history_of, run_command

WEIGHT = torch.tensor([0.5, 4.0, 1.0])
CE, BCE = F.cross_entropy, F.binary_cross_entropy_with_logits
PADDED = "data.collate._target_=lab.pad_signals"
CUSTOM = "task=custom task._target_="
CASES = {
    "positions": ("per_position", "Signals", PADDED, CE),
    "unlabelled": ("Small", "Partly", "", CE),
    "weights": (
        "Small",
        "Partly",
        "task=classification +task.weight=[0.5,4,1] +task.label_smoothing=0.1",
        partial(CE, weight=WEIGHT, label_smoothing=0.1),
    ),
    "ignored_class": (
        "Small",
        "Table",
        "task=classification +task.ignore_index=1",
        partial(CE, ignore_index=1),
    ),
    "soft": (
        "Small",
        "Soft",
        "task=classification +task.weight=[0.5,4,1]",
        partial(CE, weight=WEIGHT),
    ),
    "spare_outputs": ("wide", "Table", "task=classification", CE),
    "one_hot": ("Small", "OneHot", "", lambda out, y: CE(out, y.float())),
    "squeezed_classes": ("Squeezing", "Table", "trainer.eval_batch_size=40", CE),
    "one_logit": ("column", "Flag", "task=binary", lambda out, y: BCE(out[:, 0], y.float())),
    "guessed_logit": ("number", "Flag", "", lambda out, y: BCE(out, y.float())),
    "labels": (
        "Small",
        "Flags",
        "task=binary +task.pos_weight=[0.5,4,1]",
        partial(BCE, pos_weight=WEIGHT),
    ),
    "whole_numbers": (
        "number",
        "Years",
        "task=regression +task.loss=mse",
        lambda out, y: F.mse_loss(out, y.float()),
    ),
    "guessed_number": ("number", "Years", "", lambda out, y: F.l1_loss(out, y.float())),
    "mae": ("Small", "Amounts", "task=regression +task.loss=mae", F.l1_loss),
    "huber": (
        "Small",
        "Amounts",
        "task=regression +task.loss=huber +task.delta=0.5",
        partial(F.huber_loss, delta=0.5),
    ),
    "distance": ("Small", "Amounts", "", lambda out, y: (out - y).norm(dim=1).mean()),
    "torchs_module": ("number", "Amount", CUSTOM + "torch.nn.SmoothL1Loss", F.smooth_l1_loss),
    "torchs_weights": (
        "Small",
        "Partly",
        CUSTOM + "torch.nn.CrossEntropyLoss +task.weight=[0.5,4,1]",
        partial(CE, weight=WEIGHT),
    ),
    "torchs_function": (
        "per_position",
        "Signals",
        f"{PADDED} {CUSTOM}torch.nn.functional.cross_entropy",
        CE,
    ),
    "own_mean": ("Small", "Table", CUSTOM + "lab.focal +task.gamma=2", partial(lab.focal, gamma=2)),
    "pairwise": (
        "Small",
        "Amounts",
        CUSTOM + "lab.chamfer",
        lambda out, y: lab.chamfer(out, y).mean(),
    ),
    "own_vector": (
        "Small",
        "Amounts",
        CUSTOM + "lab.absolute_error",
        lambda out, y: lab.absolute_error(out, y).mean(),
    ),
}
LOGGED = {
    "distance": "chose task=regression",
    "guessed_logit": "one output.*task=binary",
}


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_the_plain_loops(train, capsys, name):
    model, data, more, loss = CASES[name]
    run = train(*own(model, data, *more.split()))
    assert re.search(LOGGED.get(name, ""), capsys.readouterr().out)
    dataset, collate = getattr(lab, data)(), lab.pad_signals if PADDED in more else default_collate

    def loss_of(model, batch):
        return loss(model(batch[0]), batch[1])

    expected = plain_loop(getattr(lab, model), dataset, loss_of, collate)
    assert_has_weights(run.path, expected)
    assert run.metrics["test/loss"] == pytest.approx(
        loss_of(expected, whole(dataset, collate)).item(), rel=1e-5
    )
    assert run.metrics["test/count"] == 41


@pytest.mark.parametrize("task", ["auto", "classification", "model_loss"])
def test_dict_samples_are_passed_as_keywords(train, task):
    run = train(*own("Keyworded", "Named", f"task={task}"))
    assert_has_weights(
        run.path, plain_loop(lab.Keyworded, lab.Named(), lambda m, b: m(**b)["loss"])
    )


def test_accuracy_and_metrics_count_every_position_once_and_no_padding(train):
    metrics = [
        "+metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:3,average:none}"
    ]
    metrics += ["+metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3}"]
    options = [PADDED, "task=classification", "+task.weight=[0.5,4,1]", "trainer.eval_batch_size=4"]
    run = train(*own("per_position", "Signals", *options, *metrics, "optimized_metric=test/auroc"))
    inputs, labels = whole(lab.Signals(), lab.pad_signals)
    logits = anyrank.load_model(run)(inputs).transpose(1, 2)[labels >= 0].detach()
    labels = labels[labels >= 0]
    assert run.metrics["test/acc"] == (logits.argmax(1) == labels).sum().item() / len(labels)
    f1 = measures.f1_score(logits, labels, "multiclass", num_classes=3, average="none")
    assert [run.metrics[f"test/f1_{n}"] for n in range(3)] == pytest.approx(f1.tolist())
    auroc = measures.auroc(logits.softmax(1), labels, "multiclass", num_classes=3).item()
    assert (run.record["best_value"], run.record["optimized_mode"]) == (pytest.approx(auroc), "max")


def test_micro_batches_and_steps_with_nothing_to_count_add_nothing(train):
    options = ["trainer.batch_size=4", "trainer.log_every=1"]
    run = train(*own("Small", "Partly", *f"{CUSTOM}lab.Masked".split(), *options))
    assert_has_weights(run.path, masked_reference(size=4))
    lines = [line for line in run.history() if "lr" in line]
    assert 0 < sum("train/loss" in line for line in lines) < len(lines) == 11
    assert run.metrics["test/first"] == pytest.approx(lab.Partly().rows[:, 0].mean().item())


def test_combining_keeps_one_graph_and_updates_batch_norm_once(train):
    lab.Spread.most_alive = 0
    config = own("normed", "Table", *f"{CUSTOM}lab.Spread".split(), "trainer.max_steps=1")
    run = train(*config, "trainer.micro_batch_size=4")
    assert lab.Spread.most_alive == 1

    # The same micro-batches under the same seeds, with all their graphs kept.
    def loss_of(model, batch):
        rows = []
        for number, inputs in enumerate(batch[0].split(4)):
            torch.manual_seed(derive(derive(0, Stream.MODEL, 0), 0, number))
            rows.append(model(inputs))
        return lab.Spread().combine({"rows": torch.cat(rows), "labels": batch[1]})

    assert_has_weights(run.path, plain_loop(lab.normed, lab.Table(), loss_of, steps=1))


def test_a_collate_functions_draws_do_not_depend_on_workers(train):
    config = own("Small", "Table", "data.collate._target_=lab.masking", "+data.collate.rate=0.5")
    config += ["task=classification", "trainer.micro_batch_size=null"]  # Checks start workers.
    run = train(*config)
    assert_identical(train(*config, "data.num_workers=2").path, run.path)
    assert history_of(train(*config, "data.collate.rate=0").path) != history_of(run.path)


@pytest.mark.parametrize(
    ("model", "data", "more", "message"),
    [
        ("column", "Amount", CUSTOM + "lab.absolute_error", "broadcasts"),
        ("column", "Amount", CUSTOM + "torch.nn.MSELoss", "broadcasts"),
        ("Small", "Amount", "", "Make the model's last layer match"),
        ("Small", "Amounts", CUSTOM + "lab.summed_error", "no mean over samples"),
        (
            "Small",
            "Amounts",
            CUSTOM + "torch.nn.MSELoss +task.reduction=sum",
            "grows with the batch",
        ),
        ("Small", "Table", CUSTOM + "lab.Hoarding", "would get no gradient"),
        ("Both", "Table", CUSTOM + "lab.in_batch_negatives", "no mean over samples"),
        ("Small", "Table", CUSTOM + "lab.Anchored +task.learns=true", "neither trained nor frozen"),
        ("number", "Years", "task=binary", "targets from 0 to 1"),
        ("Small", "Table", "task=classification +task.weight=[1,2]", "one weight per class"),
        ("Small", "Table", "task=regression +task.loss=l3", "distance, mse, mae or huber"),
        ("Small", "Table", "task=causal_lm", "input_ids"),
        ("Small", "Table", "task=model_loss", "finds no loss"),
        (
            "Small",
            "Partly",
            CUSTOM + "lab.Masked +metrics.m._target_=torchmetrics.MeanMetric",
            "metric_inputs",
        ),
        ("per_position", "Signals", "", "data.collate._target_"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(train, model, data, more, message):
    with pytest.raises(UserError, match=message):
        train(*own(model, data, *more.split()))


def test_a_run_that_failed_at_once_leaves_its_folder_to_the_fixed_one(train, tmp_path):
    folder = f"run_dir={tmp_path / 'run'}"
    with pytest.raises(UserError, match="finds no loss"):
        train(*own("Small", "Table", "task=model_loss", folder))
    assert train(*own("Small", "Table", folder)).status == "finished"


def test_a_misspelt_optimized_metric_loses_no_training(train, tmp_path):
    config = own("Small", "Partly", *f"{CUSTOM}lab.Masked".split(), f"run_dir={tmp_path / 'run'}")
    config.append("optimized_mode=max")
    with pytest.raises(UserError, match="Did you mean test/first"):
        train(*config, "optimized_metric=test/frist")
    assert train(*config, "optimized_metric=test/first").record["attempts"][1]["start_step"] == 3


def test_auto_trains_on_the_models_own_loss_with_all_its_terms(train):
    expected = plain_loop(lab.Penalised, lab.Named(), lambda model, batch: model(**batch)["loss"])
    assert_has_weights(train(*own("Penalised", "Named")).path, expected)


def test_a_copy_of_the_models_config_is_the_starting_model(train):
    source = train(*own("Small", "Table")).path
    anchored = [*f"{CUSTOM}lab.Anchored".split(), "+task.reference=${model}", "optimizer.lr=0"]
    assert train(*own("Small", "Table", *anchored, f"init_from={source}")).metrics["test/loss"] == 0


def test_a_vector_loss_with_a_count_does_not_depend_on_the_cuts(train, tmp_path):
    config = own("Small", "Partly", *f"{CUSTOM}lab.Labelled".split())
    whole_run, cut = (train(*config, f"trainer.eval_batch_size={size}") for size in (41, 2))
    assert cut.metrics == pytest.approx(whole_run.metrics)
    run_command("predict", cut.path, "test", "--output", tmp_path / "rows.csv", "--device=cpu")
    rows = (tmp_path / "rows.csv").read_text().splitlines()
    assert (rows[0], rows[2], len(rows)) == ("input,loss,one", "1,0,", 42)


def test_a_binary_metric_gets_the_probability_of_the_second_of_two_classes(train):
    area = "{_target_:torchmetrics.AUROC,task:binary}"
    both = "{_target_:torchmetrics.AUROC,task:multiclass,num_classes:2}"
    job = ["model=linear", "data.kind=images", "data.num_classes=2", "trainer.max_steps=1"]
    run = train(*SMALL, *job, f"+metrics.area={area}", f"+metrics.both={both}")
    assert run.metrics["test/area"] == pytest.approx(run.metrics["test/both"])
    assert run.metrics["test/area"] != pytest.approx(0.5)

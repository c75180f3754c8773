"""Whole runs in one process, against independent answers."""

import json
import math
import shutil

import pytest
import torch
import zoo
from torch.nn import functional as F

import anyrank
from anyrank.data.images import synthetic
from anyrank.general_util.errors import RunError, UserError
from anyrank.general_util.seeding import Stream, derive, permutation
from anyrank.trainer.config.schema import Settings
from anyrank.trainer.loop import saving
from anyrank.trainer.loop.evaluation import Objective
from anyrank.trainer.runs.checkpoint import saved_steps
from anyrank.trainer.runs.progress import Progress
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    NOISY,
    REGRESSION,
    SMALL,
    SMOOTH,
    assert_agree,
    assert_identical,
    history_of,
    images,
    weights_of,
    write_image_folder,
)


def test_a_run_is_a_plain_pytorch_loop(train):
    plain = ["+model.dropout=0.0", "data.crop_padding=0", "data.flip=false", "seed=3"]
    run = train(*SMOOTH, *plain, "trainer.micro_batch_size=12", "trainer.max_epochs=2")

    torch.manual_seed(3)
    model, (inputs, targets) = zoo.Smooth(1, 10, dropout=0.0), images(49, 0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for epoch in range(2):
        total = 0.0
        for batch in torch.from_numpy(permutation(derive(3, Stream.ORDER, epoch), 49)).split(12):
            loss = F.cross_entropy(model(inputs[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            total += loss.item() * len(batch)

    torch.testing.assert_close(weights_of(run.path), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert history_of(run.path)[-2]["train/loss"] == pytest.approx(total / 49, abs=1e-5)
    inputs, targets = images(101, 1)
    assert run.metrics["test/acc"] == (model.eval()(inputs).argmax(1) == targets).sum().item() / 101
    assert run.metrics["test/count"] == 101


def test_accumulating_uneven_micro_batches_changes_nothing(train):
    whole, parts = (train(*REGRESSION, f"trainer.micro_batch_size={size}") for size in (32, 5))
    assert_agree(parts.path, whole.path, world_size=1, tolerance=1e-6)


def test_recomputing_runs_layers_twice_and_leaves_the_bits_alone(train, reference):
    expected, calls = reference(), []

    def count(module, _inputs):
        calls.append(isinstance(module, torch.nn.Conv2d) and torch.is_grad_enabled())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        run = train(*SMOOTH, "trainer.activation_checkpointing=true")
    assert sum(calls) == 2 * 13
    assert_identical(run.path, expected)


def test_logging_more_often_leaves_the_weights_alone(train, reference):
    run = train(*SMOOTH, "trainer.log_every=2", "engine=data_parallel")
    assert [line["step"] for line in run.history() if "lr" in line] == [2, 4, 5]
    assert run.record["engine"] == "data_parallel"
    torch.testing.assert_close(weights_of(run.path), weights_of(reference()), atol=0, rtol=0)


def test_bitwise_training_agrees_with_the_default(train, reference):
    run = train(*SMOOTH, "trainer.bitwise=true")
    assert_agree(run.path, reference(), world_size=1)
    assert weights_of(run.path)["1.num_batches_tracked"] == 13  # Once for each micro-batch.


def test_the_seed_changes_the_run(train, reference):
    assert history_of(train(*SMOOTH, "seed=1").path) != history_of(reference())


def test_net_learns_the_synthetic_images_and_leaves_a_whole_run_folder(train):
    run = train("trainer.max_epochs=2", "data.train_size=1024", "data.val_fraction=0.125")
    assert run.metrics["test/acc"] > 0.9
    assert (run.metrics["val/count"], run.record["optimized_metric"]) == (128, "val/acc")
    assert (run.record["step"], run.record["epoch"], run.record["parameters"]) == (28, 2, 1_199_882)
    assert (run.path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Finished at step 28" in (run.path / "train.log").read_text()
    assert [line["lr"] for line in run.history() if "lr" in line] == pytest.approx([1, 0.7])
    assert run.record["attempts"][0]["versions"]["torch"] in torch.__version__


def test_the_regression_finds_its_answer(train):
    run = train("experiment=linear_regression", "data.train_size=40000", "trainer.plot=false")
    model = anyrank.load_model(run)
    assert [*model.weight[0].tolist(), model.bias.item()] == pytest.approx([1, 0, 1], abs=0.01)


def test_a_loss_that_stops_being_finite_fails_the_run_at_its_step(train, tmp_path):
    with pytest.raises(RunError, match="at step 3:"):
        train(*REGRESSION, "trainer.batch_size=5", "optimizer.lr=1e30")
    run = open_run(tmp_path / "run0")
    assert (run.status, saved_steps(run.path)) == ("failed", [])
    assert "at step 3:" in run.record["error"]


def test_debug_modes(train):
    dry = train("debug=dry_run", "trainer.eval_batch_size=7")
    assert (dry.record["step"], dry.metrics["test/count"]) == (1, 7)
    assert not (dry.path / "curves.png").exists()
    overfit = history_of(train(*SMALL, "debug=overfit").path)[-2]
    assert (overfit["step"], overfit["train/acc"]) == (100, 1)
    assert overfit["train/loss"] < 0.01
    trace = json.loads((train(*SMOOTH, "debug=profile").path / "trace.json").read_text())
    assert "aten::convolution" in {event["name"] for event in trace["traceEvents"]}


def test_early_stopping_keeps_the_best_checkpoint_even_of_short_epochs(train):
    worsening = ["optimized_metric=test/loss", "optimized_mode=max", "trainer.keep_checkpoints=1"]
    run = train(*REGRESSION, *worsening, "trainer.max_epochs=50", "trainer.patience=3")
    assert (run.record["epoch"], run.record["stopped_early"]) == (4, True)
    assert saved_steps(run.path) == [2, 8]


def test_a_best_epoch_that_was_too_short_to_save_is_saved_later(train, monkeypatch):
    monkeypatch.setattr(saving, "_WORK_PER_SAVE", 1e12)  # Only the first epoch is saved at once.
    config = [*REGRESSION, "optimized_metric=test/loss"]
    run = train(*config, "optimizer.lr=0.3", "trainer.max_epochs=37", "data.test_size=9")
    losses = {line["step"]: line["test/loss"] for line in run.history() if "test/loss" in line}
    assert run.record["best_step"] == min(losses, key=losses.get) < 74
    assert saved_steps(run.path) == [2, run.record["best_step"], 74]
    test = synthetic.regression(9, 1)
    error = anyrank.load_model(run, "best")(test.inputs) - test.targets
    assert error.abs().mean().item() == pytest.approx(min(losses.values()), abs=1e-6)


def test_a_users_task_optimizer_and_logger(train):
    task = [
        "task=custom",
        "task._target_=zoo.AbsoluteError",
        "+task.factor=2",
        "optimized_metric=test/mae",
    ]
    logger = ["logger=custom", "logger._target_=zoo.FileLogger", "+logger.suffix=json"]
    optimizer = ["optimizer=custom", "optimizer._target_=torch.optim.RMSprop"]
    run = train(*REGRESSION, *task, *logger, *optimizer)
    assert run.metrics["test/loss"] == pytest.approx(2 * run.metrics["test/mae"])
    assert run.record["optimized_mode"] == "min"
    logged = json.loads((run.path / "mine.json").read_text())
    assert logged == [{k: v for k, v in line.items() if k != "epoch"} for line in run.history()]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("model=resnet18", "channels_last"),
        ("model=custom model._target_=zoo.Viewing", "contiguous"),
    ],
)
def test_other_peoples_models_train_down_to_a_last_batch_of_one(train, model, layout):
    run = train(*SMALL, *model.split(), "data.train_size=13")
    assert (run.record["step"], run.record["choices"]["layout"]) == (2, layout)
    assert anyrank.load_model(run)(images(3, 1)[0]).shape == (3, 10)


def test_random_transforms_are_keyed_by_sample_and_not_by_worker(train, reference):
    assert_identical(train(*NOISY, "data.num_workers=2").path, reference(*NOISY))


def test_recomputing_replays_buffers_that_steer_training(train):
    normed = [*SMALL, "model=custom", "model._target_=zoo.spectrally_normed"]
    assert_identical(
        train(*normed, "trainer.activation_checkpointing=true").path, train(*normed).path
    )


def test_custom_splits_must_number_their_classes_alike(train, tmp_path):
    root = write_image_folder(tmp_path / "images")
    shutil.rmtree(root / "test/cat")
    config = ["model=linear", "data=custom"]
    for split in ("train", "test"):
        config += [f"data.{split}._target_=torchvision.datasets.ImageFolder"]
        config += [f"+data.{split}.root={root / split}"]
        config += [f"+data.{split}.transform._target_=torchvision.transforms.ToTensor"]
    with pytest.raises(UserError, match="other classes"):
        train(*config)
    with pytest.raises(UserError, match="has the label 1"):
        train(*NOISY, "data.num_classes=1")


def test_a_first_evaluation_that_is_nan_is_not_the_best():
    progress, objective = Progress(), Objective(Settings(optimized_metric="val/f1"), ["val"], {})
    objective.settle(["val/f1"])
    for progress.step, value in enumerate([math.nan, 0.2, math.nan, 0.1], 1):
        progress.metrics = {"val/f1": value}
        objective.judge(progress)
    assert (progress.best_step, progress.best_value, progress.stale_evaluations) == (2, 0.2, 2)


def test_gradient_hooks_run(train):
    run = train(*SMOOTH, "model._target_=zoo.with_gradient_hooks", "optimizer.weight_decay=0")
    torch.manual_seed(0)
    start, end = zoo.Smooth(1, 10).state_dict(), weights_of(run.path)
    assert {name for name in start if start[name].equal(end[name])} == {"9.weight", "9.bias"}


class Unsavable(torch.nn.Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 1)

    def get_extra_state(self):
        return range(3)

    def set_extra_state(self, state):
        pass


def test_extra_state_that_cannot_be_saved_is_refused_before_the_first_step(train, tmp_path):
    with pytest.raises(UserError, match="cannot save _extra_state"):
        train(*REGRESSION, f"model._target_={__name__}.Unsavable", "trainer.log_every=1")
    assert not (tmp_path / "run0/metrics.jsonl").exists()


class Delegating(anyrank.Callback):
    def on_epoch_end(self, run):
        run.stop()

    def after_step(self, run):
        self.on_epoch_end(run)


class Inheriting(Delegating):
    def after_step(self, run):
        super().after_step(run)


def test_a_hook_that_an_overridden_method_calls_is_no_mistake(train):
    assert train(*REGRESSION, f"+callbacks.a._target_={__name__}.Inheriting").record["step"] == 1

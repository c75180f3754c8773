"""The worked examples of docs/examples, against plain loops, on one rank and on several."""

import csv
import json
import math
from functools import cache, partial

import contrastive
import detection
import language
import numpy as np
import preference
import pytest
import segmentation
from torch.nn import functional as F
from torch.utils.data import default_collate
from torchmetrics.functional import jaccard_index

from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, PLAIN, assert_has_weights, masked_reference, own, plain_loop, whole
from tests.support import EXAMPLES, TRAIN, assert_identical, extended, run_command


def preference_loss(model, batch):
    return (
        preference.DPO(language.tiny_gpt2().requires_grad_(False)).step(model, batch)["loss"].mean()
    )


def contrastive_loss(model, batch):
    task = contrastive.Contrastive()
    return task.combine(task.step(model, batch))["loss"]


def detection_loss(model, batch):
    return sum(model.train()(*batch).values())


# The model, the training set, the loss of a whole batch, the collate function, and the test set.
PLAIN_LOOPS = {
    "language": (
        language.tiny_gpt2,
        language.Sums(),
        lambda m, b: m(**b).loss,
        language.tokenize,
        language.Sums(13, 100),
    ),
    "preference": (
        language.tiny_gpt2,
        preference.Preferences(),
        preference_loss,
        preference.tokenize_both,
        preference.Preferences(13, 100),
    ),
    "contrastive": (
        contrastive.TwoTowers,
        contrastive.TwoViews(),
        contrastive_loss,
        default_collate,
        contrastive.TwoViews(13, 1),
    ),
    "segmentation": (
        partial(segmentation.segmenter, 1, 3),
        segmentation.Scenes(),
        lambda m, b: F.cross_entropy(m(b[0]), b[1], ignore_index=255),
        default_collate,
        segmentation.Scenes(13, 100),
    ),
    "detection": (
        detection.tiny_retinanet,
        detection.Squares(),
        detection_loss,
        detection.as_lists,
        detection.Squares(13, 100),
    ),
}


@cache
def expected(name):
    """The plain loop's model, and its test loss."""
    *training, test = PLAIN_LOOPS[name]
    model, (loss_of, collate) = plain_loop(*training), training[2:]
    size = 8 if name == "contrastive" else 13
    cuts = [range(start, min(start + size, 13)) for start in range(0, 13, size)]
    losses = [loss_of(model, collate([test[n] for n in cut])).item() * len(cut) for cut in cuts]
    return model, sum(losses) / 13


def example(name, *more):
    sizes = [] if name == "contrastive" else ["trainer.eval_batch_size=3"]
    return [f"experiment={name}", *PLAIN, *sizes, *more]


def assert_is_the_plain_loop(folder, name, world_size=1):
    run, (model, loss) = open_run(folder), expected(name)
    assert (run.record["world_size"], run.metrics["test/count"]) == (world_size, 13)
    assert_has_weights(folder, model)
    assert run.metrics["test/loss"] == pytest.approx(loss, rel=1e-5), folder
    if name == "language":
        assert run.metrics["test/perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    if name == "segmentation":
        images, masks = whole(segmentation.Scenes(13, 100))
        iou = jaccard_index(model(images), masks, "multiclass", num_classes=3, ignore_index=255)
        assert run.metrics["test/iou"] == pytest.approx(iou.item())


COLUMNS = {
    "language": {"loss", "perplexity"},
    "preference": {"loss", "margin"},
    "contrastive": {f"{side}_{n}" for side in ("left", "right") for n in range(8)},
    "segmentation": {"labels"},
    "detection": {"loss", "classification", "bbox_regression", "prediction"},
}


@pytest.mark.parametrize("name", PLAIN_LOOPS)
def test_it_trains_evaluates_and_predicts(train, tmp_path, capsys, name):
    run = train(*example(name), config_dir=EXAMPLES / "conf")
    assert_is_the_plain_loop(run.path, name)
    assert run_command("evaluate", run.path) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(run.metrics)
    run_command("predict", run.path, "test", "--output", tmp_path / "rows.csv", "--device=cpu")
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row.pop("input") for row in rows] == list(map(str, range(13)))
    assert set(rows[0]) == COLUMNS[name]
    if name in ("preference", "detection"):
        assert np.mean([float(row["loss"]) for row in rows]) == pytest.approx(
            expected(name)[1], 1e-4
        )


@pytest.mark.parametrize("task", ["auto", "model_loss"])
def test_a_language_models_own_loss_is_weighed_by_tokens(train, task):
    run = train(*example("language", f"task={task}"), config_dir=EXAMPLES / "conf")
    assert_has_weights(run.path, expected("language")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "engines", [*map(extended, ["fsdp", "ddp zero2", "bitwise zero3", "zero0 zero1"])]
)
def test_every_engine_gives_the_plain_loop(on_ranks, tmp_path, engines):
    jobs, examples = {}, {}
    masked = ["task=custom", "task._target_=lab.Masked", "trainer.batch_size=8"]
    for engine in engines.split():
        options = ENGINES[engine]
        for name in (
            PLAIN_LOOPS if engine in ("ddp", "fsdp", "zero3") else ["language", "contrastive"]
        ):
            jobs[f"{engine}-{name}"], examples[f"{engine}-{name}"] = example(name, *options), name
        jobs[f"{engine}-one_pass"] = example("contrastive", *options, "trainer.micro_batch_size=8")
        examples[f"{engine}-one_pass"] = "contrastive"
        jobs[f"{engine}-masked"] = own("Small", "Partly", *masked, *options)
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for folder, name in examples.items():
        assert_is_the_plain_loop(tmp_path / folder, name, world_size=2)
    for engine in engines.split():
        assert_has_weights(tmp_path / f"{engine}-masked", masked_reference(size=8))


@pytest.mark.slow
@pytest.mark.extended
def test_three_ranks_give_the_plain_loop_and_bitwise_runs_resume_to_one_ranks_bits(
    on_ranks, train, tmp_path
):
    bitwise = ["trainer.bitwise=true", "trainer.max_epochs=2"]
    jobs = {name: example(name) for name in ("contrastive", "segmentation")}
    jobs["default"] = example("contrastive", "trainer.micro_batch_size=null")
    for name in ("contrastive", "language"):
        folder = f"run_dir={tmp_path / f'bitwise-{name}'}"
        train(
            *example(name, *bitwise, folder, "trainer.max_epochs=1"), config_dir=EXAMPLES / "conf"
        )
        jobs[f"bitwise-{name}"] = example(name, *bitwise)
    assert on_ranks(3, jobs) == dict.fromkeys(jobs)
    for folder, name in (("contrastive",) * 2, ("default", "contrastive"), ("segmentation",) * 2):
        assert_is_the_plain_loop(tmp_path / folder, name, world_size=3)
    for name in ("contrastive", "language"):
        unbroken = train(*example(name, *bitwise), config_dir=EXAMPLES / "conf")
        assert_identical(tmp_path / f"bitwise-{name}", unbroken.path)


@pytest.mark.slow
@pytest.mark.extended
def test_split_models_count_alike_or_refuse_the_task(on_ranks, spawn, tmp_path):
    stages, columns = (
        ["dist.pipeline_parallel=2"],
        ["dist.tensor_parallel=2", "tensor_plan.column=[left.0]", "tensor_plan.row=[left.2]"],
    )
    compare = ["+callbacks.c={_target_:lab.Meddling,action:compare}", "dist.tensor_parallel=2"]
    jobs = {
        "segmentation": example("segmentation", *stages),
        "contrastive": example("contrastive", *columns),
        "drifting": own(
            "Drifting", "Table", *compare, "tensor_plan.column=[0]", "tensor_plan.row=[2]"
        ),
    }
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    refused = own("Keyworded", "Named", *stages, "dist.nproc=2")
    assert "engine=pipeline needs" in spawn(*TRAIN, *refused).finish(2)
    for name in ("segmentation", "contrastive"):
        assert_is_the_plain_loop(tmp_path / name, name, world_size=2)

"""Every model of conf/model trains, evaluates, saves and resumes on two GPUs, under each engine."""

import itertools
import math

import pytest
import torch

from anyrank.trainer.runs.stored_run import open_run
from tests import chats, standin
from tests.support import ROOT, assert_identical, history_of, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.two_gpus, pytest.mark.slow]
MODELS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml"))
ENGINES = {
    "ddp": ["engine=ddp"],
    "zero2": ["engine=deepspeed", "engine.zero_stage=2"],
    "zero3": ["engine=deepspeed", "engine.zero_stage=3"],
    "fsdp": ["engine=fsdp"],
}
LAYOUTS = list(itertools.product(ENGINES, ["fp32", "bf16"]))
# A batch of eight, and then one of a single sample, which leaves the second rank a filler.
TWO_STEPS = ["trainer.batch_size=8", "trainer.max_epochs=1", "trainer.log_every=1"]
TWO_STEPS += ["trainer.checkpoint_every=1", "trainer.keep_checkpoints=2"]
TWO_STEPS += ["trainer.device=cuda", "trainer.plot=false"]
IMAGES = ["data.train_size=9", "data.test_size=5", "data.image_size=12", "data.channels=1"]
TINY = {
    "convnet": ["model.widths=[4,8]"],
    "custom": ["model._target_=zoo.Smooth"],
    "mlp": ["model.widths=[8,8]"],
    "pyramidnet": ["model.depth=8", "model.alpha=6"],
    "timm": ["model.path=test_resnet", "model.pretrained=false"],
    "whitened_net": ["model.widths=[8,8]"],
}


def table(folder):
    for name, numbers in (("train", range(9)), ("test", range(9, 14))):
        rows = [f"{n * 5 % 14}.5,{'abc'[n % 3]},{('no', 'yes')[n % 2]}" for n in numbers]
        (folder / f"{name}.csv").write_text("\n".join(["size,kind,answer", *rows]))
    files = [f"data.path={folder / 'train.csv'}", f"data.test_path={folder / 'test.csv'}"]
    return ["model=tabular", "data=table", *files, "data.target=answer", "data.val_fraction=0"]


def overrides_of(model, folder):
    if model == "tabular":
        without_val = ["trainer.final_weights=last", "optimized_metric=null"]
        return [*table(folder), "model.members=2", "model.widths=[8]", *without_val]
    if model != "huggingface":
        return [f"model={model}", *IMAGES, *TINY.get(model, [])]
    base = chats.save_base(folder / "llama", "llama")
    train = chats.write_rows(folder / "train.jsonl", chats.chat_rows(9))
    test = chats.write_rows(folder / "test.jsonl", chats.chat_rows(5, repeats=2))
    data = ["data=text", f"data.root={folder}", f"data.path={train}", f"data.test_path={test}"]
    return ["model=huggingface", f"model.path={base}", *data, "data.val_fraction=0"]


@pytest.fixture
def check(on_ranks, tmp_path):
    """Runs each (model, engine, precision), and again from its first step, all in one launch."""

    def run(cases):
        jobs = {}
        for model, engine, precision in cases:
            name, layout = f"{model}-{engine}-{precision}", ENGINES[engine]
            config = [*overrides_of(model, tmp_path), *TWO_STEPS, *layout]
            jobs[name] = [*config, f"trainer.precision={precision}"]
            jobs[f"{name}-resumed"] = [f"from={name}:1", *jobs[name]]
        assert on_ranks(2, jobs) == dict.fromkeys(jobs)
        losses = {}
        for case in cases:
            unbroken = tmp_path / "-".join(case)
            resumed = open_run(tmp_path / f"{unbroken.name}-resumed")
            record = resumed.record
            assert (resumed.status, record["step"], record["world_size"]) == ("finished", 2, 2)
            assert resumed.metrics["test/count"] == 5
            assert math.isfinite(resumed.metrics["test/loss"])
            if standin.IS_ACTIVE:
                assert_identical(resumed.path, unbroken)
            else:  # A GPU's kernels may add in any order.
                weights = weights_of(resumed.path), weights_of(unbroken)
                torch.testing.assert_close(*weights, atol=1e-2, rtol=1e-2)
            lines = history_of(unbroken)
            losses[case] = [line["train/loss"] for line in lines if "train/loss" in line]
        return losses

    return run


def test_each_model_runs_under_some_engine_and_precision(check):
    small = [model for model in MODELS if model not in ("resnet18", "timm")]
    check([(model, *layout) for model, layout in zip(small, itertools.cycle(LAYOUTS[::-1]))])


@pytest.mark.extended
@pytest.mark.parametrize("model", MODELS)
def test_a_model_runs_alike_under_each_engine_and_precision(check, model):
    losses = check([(model, *layout) for layout in LAYOUTS])
    first, second = losses[model, "ddp", "fp32"]
    for (_, engine, precision), actual in losses.items():
        if precision == "fp32":
            assert actual == pytest.approx([first, second], rel=1e-2), engine
        else:  # The second loss is a single sample's, which rounding can move far.
            assert actual[0] == pytest.approx(first, rel=5e-2), engine

"""model=timm, a model's own normalisation, and a head on a frozen body."""

import copy
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import anyrank
from anyrank.general_util.errors import UserError
from tests import chats
from tests.plain import PLAIN, assert_has_weights, plain_loop
from tests.support import (
    SMALL,
    assert_identical,
    config_of,
    extended,
    run_command,
    weights_of,
    write_image_folder,
)

CFG = {"mean": (0.1, 0.2, 0.6), "std": (0.3, 0.4, 0.5), "input_size": (3, 16, 16), "crop_pct": 1.0}
HEAD = ["model.head_only=true", "trainer.micro_batch_size=null"]


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(1)
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=CFG)
    model(torch.randn(8, 3, 16, 16))  # For statistics that a new model does not have.
    (tmp_path / "base").mkdir()
    timm.models._hub.save_for_hf(model, tmp_path / "base", safe_serialization=True)
    return tmp_path / "base"


@pytest.fixture
def photos(base, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_DATA", str(tmp_path / "downloads"))
    root = write_image_folder(tmp_path / "photos", (("train", 13), ("test", 3)))
    return ["model=timm", f"model.path={base}", "data=image_folder", f"data.root={root}", *PLAIN]


@pytest.fixture
def seen(monkeypatch):
    """The sizes of the batches that a ResNet's body is given in this process."""
    sizes, body = [], timm.models.ResNet.forward_features
    noting = lambda model, images: sizes.append(len(images)) or body(model, images)  # noqa: E731
    monkeypatch.setattr(timm.models.ResNet, "forward_features", noting)
    return sizes


def read(folder):
    """By hand, in the order of an image folder: one image of each class in turn."""
    classes = [sorted(path.iterdir()) for path in sorted(folder.iterdir())]
    mean, std = (torch.tensor(CFG[key])[:, None, None] for key in ("mean", "std"))
    return [
        ((torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 255 - mean) / std, label)
        for turn in zip(*classes, strict=True)
        for label, path in enumerate(turn)
    ]


def test_a_head_is_the_plain_loops_and_the_body_sees_each_image_once(train, photos, base, seen):
    first = train(*photos, *HEAD, "optimizer.lr=0", "data.val_fraction=0")
    assert 48 <= sum(seen) < 2 * 48
    seen.clear()
    run = train(*photos, *HEAD, "trainer.max_epochs=3", "data.val_fraction=0")
    assert sum(seen) == 1

    def frozen():
        model = timm.create_model("test_resnet", num_classes=3)
        model.load_state_dict(weights_of(first.path))
        model.requires_grad_(False).fc.requires_grad_(True)
        return model

    def loss_of(model, batch):
        return F.cross_entropy(model.eval()(batch[0]), batch[1])

    root = base.parent / "photos"
    assert_has_weights(run.path, plain_loop(frozen, read(root / "train"), loss_of, epochs=3))
    model, pretrained = anyrank.load_model(run), load_file(base / "model.safetensors")
    changed = [name for name, v in model.state_dict().items() if not v.equal(pretrained[name])]
    assert changed == ["fc.weight", "fc.bias"]
    images, labels = torch.utils.data.default_collate(read(root / "test"))
    loss = F.cross_entropy(copy.deepcopy(model).train()(images), labels).item()
    assert run.metrics["test/loss"] == pytest.approx(loss, abs=1e-5)


def test_the_bits_depend_on_neither_the_cache_nor_threads_nor_a_pause(train, photos, base, seen):
    job = [*photos, *HEAD, "data.folds=3", "data.fold=0"]
    whole = train(*job, "trainer.max_epochs=2", "trainer.threads=1")
    seen.clear()
    train(*job, "data.fold=1", "seed=1")
    assert sum(seen) == 1
    paused = train(*job, "trainer.threads=2")
    shutil.rmtree(base.parent / "downloads")
    shutil.rmtree(base)
    run_command("resume", paused.path, "trainer.max_epochs=2", "trainer.threads=2")
    assert sum(seen) > 48
    assert_identical(paused.path, whole.path)
    assert len(whole.predict([base.parent / "photos/test/cat/0.png"])) == 1


def test_a_changed_image_or_body_meets_no_old_features(train, photos, base):
    def is_right():
        model = anyrank.load_model(run := train(*photos, *HEAD, "trainer.max_steps=1"))
        images, labels = torch.utils.data.default_collate(read(base.parent / "photos/test"))
        loss = F.cross_entropy(model(images), labels).item()
        return run.metrics["test/loss"] == pytest.approx(loss, abs=1e-6)

    assert is_right()
    Image.new("RGB", (16, 16), "red").save(base.parent / "photos/test/cat/0.png")
    assert is_right()
    weights = {name: value.clone() for name, value in load_file(base / "model.safetensors").items()}
    save_file(weights | {"conv1.0.weight": -weights["conv1.0.weight"]}, base / "model.safetensors")
    assert is_right()


class Halving(anyrank.Callback):
    def __init__(self, layer):
        self.layer = layer

    def after_step(self, run):
        run.model.get_submodule(self.layer).weight.data.mul_(0.5)


def test_a_callback_may_write_to_the_head_but_not_to_the_body(train, photos):
    job = [*photos, *HEAD, f"+callbacks.halving._target_={__name__}.Halving"]
    assert train(*job, "+callbacks.halving.layer=fc").record["status"] == "finished"
    with pytest.raises(UserError, match="a callback has changed the body's weights"):
        train(*job, "+callbacks.halving.layer=bn1")


def test_dropout_in_a_frozen_body_is_refused(train, photos):
    with pytest.raises(UserError, match="drop_rate has no effect"):
        train(*photos, *HEAD, "+model.drop_rate=0.5")


def test_two_ranks_and_a_body_that_runs_in_every_step_agree(train, photos, on_ranks, tmp_path):
    jobs = {"ddp": [*photos, *HEAD], "fsdp": [*photos, *HEAD, "engine=fsdp"]}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    expected = weights_of(train(*jobs["ddp"]).path)
    for name in jobs:
        torch.testing.assert_close(weights_of(tmp_path / name), expected)


@pytest.mark.parametrize(("kind", "is_stored"), [("bert", True), extended("llama", False)])
def test_a_head_on_text_is_that_of_the_whole_model(train, tmp_path, caplog, kind, is_stored):
    rows = [{"text": chats.word(n), "y": "ab"[n % 2]} for n in range(30)]
    base, path = chats.save_base(tmp_path / "base", kind), tmp_path / "rows.jsonl"
    job = chats.on_text(base, chats.write_rows(path, rows), "data.target=y", *HEAD)
    run = train(*job, "data.val_fraction=0.2")
    assert ("runs once for each" in caplog.text) == is_stored
    each_step = train(*job, "data.val_fraction=0.2", "trainer.group_by_length=true")
    torch.testing.assert_close(weights_of(run.path), weights_of(each_step.path))
    assert run.metrics == pytest.approx(each_step.metrics, abs=1e-5)
    trained = [n for n, p in anyrank.load_model(run).named_parameters() if p.requires_grad]
    assert {name.partition(".")[0] for name in trained} == {"classifier" if is_stored else "score"}
    with pytest.raises(UserError, match="head_only trains a classifier's head"):
        train(*job, "+model.lora.r=2")


def test_a_transformer_takes_grey_images_of_another_size(train, photos):
    other = ["model.path=test_vit", "model.pretrained=false", "data.image_size=32"]
    run = train(*photos, *other, "data.channels=1", "trainer.max_steps=1")
    assert anyrank.load_model(run)(torch.zeros(2, 1, 32, 32)).shape == (2, 3)
    assert run.record["data"]["std"] == [0.5]
    with pytest.raises(UserError, match=r"shape \[3, 40, 40\].*patch size"):
        train(*photos, *other, "data.image_size=40")
    with pytest.raises(UserError, match="cannot find the model resnet81"):
        train(*photos, "model.path=resnet81", "model.pretrained=false")


def test_the_recipe_follows_the_architecture_and_gives_way(base):
    def recipe(path, *more):
        config = config_of("model=timm", f"model.path={path}", "data=image_folder", *more)
        return config["optimizer"]["lr"], config["scheduler"]["warmup_fraction"]

    assert recipe("resnet18.a1_in1k") == recipe("hf-hub:timm/seresnext26d_32x4d") == (1e-3, 0.1)
    assert recipe("vit_base_resnet50d_224", "scheduler.warmup_steps=5") == (1e-4, 0)
    (base / "config.json").write_text('{"architecture": "resnet18"}')
    assert (recipe(base)[0], recipe(base, "model.head_only=true")[0]) == (1e-3, 2e-3)


class WithConfig(nn.Linear):
    pretrained_cfg = CFG

    def __init__(self):
        super().__init__(3, 10)

    def forward(self, images):
        return super().forward(images.mean((2, 3)))


def test_any_model_gives_the_mean_and_deviation_that_are_not_set(train, monkeypatch):
    job = [*SMALL, "data.channels=3", "model=custom", f"model._target_={__name__}.WithConfig"]
    job += ["data.std=[0.25]", "scheduler=constant"]
    run = train(*job)
    assert (run.record["data"]["mean"], run.record["data"]["std"]) == ([0.1, 0.2, 0.6], [0.25])
    typed = train(*job, "data.mean=[0.1,0.2,0.6]", "trainer.max_epochs=2")
    monkeypatch.setattr(WithConfig, "pretrained_cfg", {"mean": [0.9]})
    run_command("resume", run.path, "trainer.max_epochs=2")
    assert_identical(run.path, typed.path)
    with pytest.raises(UserError, match=r"(?s)another experiment.*data\.mean"):
        run_command("train", *job, "data.mean=[0.5]", f"run_dir={run.path}")
    with pytest.raises(UserError, match=r"keeps the run's data\.mean"):
        typed.evaluate(["data.mean=[0.5]"])

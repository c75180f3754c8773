"""Weights that have been loaded stay, whatever becomes of their file."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import anyrank
from anyrank.trainer.loop import timm_model
from anyrank.trainer.loop.evaluation import Evaluator
from anyrank.trainer.runs.weights import load_weights, open_weights
from tests import chats
from tests.support import assert_identical, extended, run_command


def zero(file):
    """In place, as cp writes."""
    file.write_bytes(bytes(file.stat().st_size))


class Overwrite(anyrank.Callback):
    file = None

    def after_step(self, run):
        if self.file and run.step == 1:
            zero(self.file)


class Distil(anyrank.Task):
    def __init__(self, teacher):
        self.teacher = teacher

    def step(self, model, batch):
        ours, theirs = (net(batch["input_ids"][:, :2]).logits for net in (model, self.teacher))
        return {"loss": (ours - 2 * theirs).square().mean((1, 2))}


@pytest.fixture
def text(tmp_path):
    path = chats.write_rows(tmp_path / "rows.jsonl", [{"text": chats.word(n)} for n in range(12)])
    base = chats.save_base(tmp_path / "base", "llama")
    return chats.on_text(base, path, "trainer.batch_size=4", "trainer.max_steps=2")


TAUGHT = f"task=custom task._target_={__name__}.Distil +task.teacher=${{model}}"


@pytest.mark.parametrize("more", [TAUGHT, extended(""), extended("+model.lora.r=2")])
def test_a_run_ends_the_same_if_its_base_is_overwritten(train, text, tmp_path, monkeypatch, more):
    overrides = [*text, *more.split(), f"+callbacks.a._target_={__name__}.Overwrite"]
    untouched = train(*overrides)
    monkeypatch.setattr(Overwrite, "file", tmp_path / "base/model.safetensors")
    assert_identical(train(*overrides).path, untouched.path)
    assert not any(Overwrite.file.read_bytes())


def test_a_loaded_model_keeps_its_outputs(train, text, tmp_path):
    run, ids = train(*text), torch.tensor([[1, 2, 3]])
    model = anyrank.load_model(run)
    before = model(ids).logits
    zero(tmp_path / "base/model.safetensors")
    zero(run.path / "model.safetensors")
    assert model(ids).logits.equal(before)


def test_a_model_of_timm_keeps_its_weights(tmp_path):
    saved = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(saved, tmp_path, safe_serialization=True)
    model = timm_model.load(str(tmp_path))
    zero(tmp_path / "model.safetensors")
    assert model.conv1[0].weight.equal(saved.conv1[0].weight)


def test_extra_state_is_no_mapping_of_the_file(tmp_path):
    class Keeping(nn.Module):
        kept = torch.zeros(3)

        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    model, file = Keeping(), tmp_path / "start.safetensors"
    save_file({"_extra_state": torch.ones(3)}, file)
    load_weights(model, open_weights(file).entries(model), file, [], take=lambda *_: False)
    zero(file)
    assert model.kept.tolist() == [1, 1, 1]


def test_the_line_of_evaluate_has_null_for_what_json_lacks(reference, capsys, monkeypatch):
    run = reference()
    monkeypatch.setattr(Evaluator, "run", lambda *_, **__: {"val/a": float("inf"), "val/b": 2.0})
    run_command("evaluate", run)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"val/a": None, "val/b": 2.0}

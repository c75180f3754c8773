"""${model} in a task stays the model as the run starts, whatever becomes of the model's node."""

from pathlib import Path

import pytest

import anyrank
from tests.chats import chat_rows, on_text, save_base, write_rows
from tests.plain import own
from tests.support import history_of, run_command

AT_REST = ["task=custom", "+task.reference=${model}", "optimizer.lr=0"]


class Distance(anyrank.Task):
    def __init__(self, reference):
        self.reference = reference

    def step(self, model, batch):
        inputs = {key: batch[key][:, :2] for key in ("input_ids", "attention_mask")}
        return (model(**inputs).logits - self.reference(**inputs).logits).abs().sum((1, 2))


def test_a_pretrained_folder_with_a_relative_path_gets_init_from_too(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_base(tmp_path / "base", "llama")
    write_rows(tmp_path / "rows.jsonl", chat_rows(8))
    keys = on_text(Path("base"), "rows.jsonl", "trainer.max_steps=1")
    tuned = train(*keys)
    run = train(*keys, *AT_REST, f"task._target_={__name__}.Distance", f"init_from={tuned.path}")
    assert history_of(run.path)[0]["train/loss"] == pytest.approx(0, abs=1e-5)


def test_a_fork_that_sets_a_key_of_the_model_keeps_its_teacher(train, tmp_path):
    source = train(*own("Small", "Table")).path
    keys = [*AT_REST, "task._target_=lab.Anchored", f"init_from={source}"]
    parent, fork = train(*own("Small", "Table", *keys)).path, tmp_path / "fork"
    run_command("fork", parent, "--step=0", f"run_dir={fork}", "+model.outputs=3")
    assert anyrank.load_run(fork).metrics["test/loss"] == 0

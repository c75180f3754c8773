"""The guides to fine-tuning against independent answers, with tiny untrained models."""

import csv
import re
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file

import anyrank
from anyrank.trainer.runs.stored_run import open_run
from tests import chats
from tests.chats import write_rows
from tests.plain import PLAIN, assert_has_weights, plain_loop
from tests.support import EXAMPLES, ROOT, run_command, write_image_folder

GUIDES = "".join(
    (ROOT / f"docs/guides/{name}.md").read_text() for name in ("images", "language-models")
).replace("\\\n", "")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves the guides' files, and runs their commands that name a run's folder."""
    for name, content in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", GUIDES, re.S):
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "dpo", raising=False)  # The test of the guide has one too.

    def run(folder, *overrides):
        first, *others = re.findall(rf"^\$ anyrank (.*{folder}\b.*)", GUIDES, re.M)
        for command in [f"{first} {' '.join(overrides)} trainer.plot=false", *others]:
            assert run_command(*shlex.split(command)) == 0

    return run


def test_photos_to_a_timm_model(follow, tmp_path):
    write_image_folder(tmp_path / "photos", (("train", 8), ("test", 2)))
    Path("new-photos").symlink_to("photos/test")
    small = ["model.path=test_resnet", "model.pretrained=false", "data.image_size=32"]
    follow("runs/photos", *small, "trainer.max_epochs=2")
    model = timm.create_model("test_resnet", num_classes=3)
    model.load_state_dict(load_file("resnet18.safetensors"))
    rows = [row.split(",") for row in Path("predictions.csv").read_text().splitlines()[1:]]
    right = [f"{label}/" in name for name, label, *_ in rows]
    assert np.mean(right) == open_run(Path("runs/photos")).metrics["test/acc"]


def on_tiny(kind, *more):
    return [f"model.path={chats.save_base(Path('base'), kind)}", "data.root=cache", *more]


def test_chats_to_an_adapter_that_generates_the_same_in_peft(follow):
    write_rows(Path("chats.jsonl"), chats.chat_rows(24))
    Path("questions.txt").write_text("abc\r\n")
    follow("runs/chat", *on_tiny("llama", "optimizer.lr=0.1", "trainer.max_epochs=1"))
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
    prompt = tokenizer.apply_chat_template(
        chats.chat("abc"), add_generation_prompt=True, return_tensors="pt"
    )
    untuned, model = base(**prompt).logits, peft.PeftModel.from_pretrained(base, "adapter")
    assert model(**prompt).logits.equal(anyrank.load_model("runs/chat")(**prompt).logits)
    assert not model(**prompt).logits.allclose(untuned, atol=1e-4)
    said = model.generate(**prompt, max_new_tokens=128, eos_token_id=[chats.EOS, chats.END])
    said = tokenizer.decode(said[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [{"input": "0", "prediction": said.strip()}]


@pytest.mark.extended
def test_labelled_text_and_pairs(follow):
    rows = [f"{chats.word(n)},{'ab'[n % 2]}\n" for n in range(24)]
    Path("reviews.csv").write_text("".join(["review,mood\n", *rows]))
    Path("new.csv").write_text("review\nabc\n")
    follow("runs/moods", *on_tiny("bert"))
    run_command("predict", "runs/moods", "new.csv", "--output", "moods.csv")
    assert Path("moods.csv").read_text("utf-8-sig").startswith("input,label,probability")
    write_rows(
        Path("pairs.jsonl"), [{"prompt": chats.word(n), "completion": "b"} for n in range(24)]
    )
    follow("runs/pairs", *on_tiny("t5", "optimizer.lr=0.05"))
    assert open_run(Path("runs/pairs")).metrics["val/exact_match"] == 1


def test_dpo_from_a_file_is_the_plain_loop(follow):
    rows = [
        {"prompt": chats.word(n), "chosen": "b", "rejected": "cd"[: 1 + n % 2]} for n in range(20)
    ]
    write_rows(Path("preferences.jsonl"), rows)
    plain = [*PLAIN, "trainer.clip_grad_norm=null", "data.val_fraction=0", "model.lora=null"]
    follow("runs/dpo", *on_tiny("llama", *plain))
    make = partial(transformers.AutoModelForCausalLM.from_pretrained, "base")
    reference = make().requires_grad_(False)

    def likelihood(model, row, side):
        prompt, answer = [chats.BOS, *chats.ids(row["prompt"])], [*chats.ids(row[side]), chats.EOS]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return -model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)

    def loss_of(model, batch):
        chosen, rejected = (
            torch.stack(
                [likelihood(model, r, side) - likelihood(reference, r, side) for r in batch]
            )
            for side in ("chosen", "rejected")
        )
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    assert_has_weights("runs/dpo", plain_loop(make, rows, loss_of, list))


def test_a_whole_model_exports_with_its_weights_tied(train, tmp_path):
    run = train("experiment=language", *PLAIN, config_dir=EXAMPLES / "conf")
    run_command("export", run.path, "--format=huggingface", "--output", tmp_path / "out")
    model, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        torch.tensor([[3, 1]]),
    )
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model(tokens).logits.equal(anyrank.load_model(run)(tokens).logits)
    # That file leaves the tied weight's second name out.
    again = [f"init_from={tmp_path / 'out/model.safetensors'}", "optimizer.lr=0"]
    started = train("experiment=language", *PLAIN, *again, config_dir=EXAMPLES / "conf")
    assert started.metrics == run.metrics

"""docs/fine-tuning.md, with tiny untrained models in place of the downloaded ones."""

import re
import shlex
from pathlib import Path

import language
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import anyrank
from anyrank.trainer import cli, commands
from anyrank.trainer.storage.run_folder import open_run
from tests.plain import PLAIN
from tests.support import EXAMPLES, ROOT, write_image_folder

TUTORIAL = (ROOT / "docs/fine-tuning.md").read_text()


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves the tutorial's files, and runs one of its blocks of commands."""
    for name, content in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", TUTORIAL, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(number, *overrides):
        first, *others = re.findall(r"```sh\n(.*?)```", TUTORIAL, re.S)[number].splitlines()
        for command in [f"{first} {' '.join(overrides)} trainer.plot=false", *others]:
            assert cli._dispatch(shlex.split(command)[1:]) == 0

    return run


def test_images_to_a_timm_model(follow, tmp_path):
    write_image_folder(tmp_path / "images", (("train", 8), ("test", 2)))
    small = [
        "data.transform.input_size=32",
        "data.eval_transform.input_size=32",
        "data.num_workers=0",
    ]
    follow(
        0, *small, "model.pretrained=false", "model.num_classes=3", "model.model_name=test_resnet"
    )
    timm.create_model("test_resnet", num_classes=3).load_state_dict(
        load_file("resnet18.safetensors")
    )
    rows = [row.split(",") for row in Path("predictions.csv").read_text().splitlines()[1:]]
    right = [f"/{label}/" in name for name, label, _ in rows]
    assert np.mean(right) == open_run(Path("runs/images")).metrics["test/ema_acc"]


def test_text_to_an_adapter_that_peft_loads(follow):
    tokenizer = Tokenizer(models.WordLevel({"end": 0} | {str(n): n + 1 for n in range(10)}, "end"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end"
    ).save_pretrained("base")
    language.tiny_gpt2().save_pretrained("base")
    Path("text.txt").write_text("".join(" ".join(str(7**n)) + "\r\n" for n in range(3, 50)))
    follow(1, "vars.base=base", "optimizer.lr=0.1")
    base, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained("base"),
        torch.tensor([[3, 1, 4]]),
    )
    untuned = base(tokens).logits
    logits = peft.PeftModel.from_pretrained(base, "adapter")(tokens).logits
    assert logits.equal(anyrank.load_model("runs/lora")(tokens).logits)
    assert not logits.allclose(untuned, atol=1e-4)


def test_a_whole_model_exports_with_its_weights_tied(train, tmp_path):
    run = train("experiment=language", *PLAIN, config_dir=EXAMPLES / "conf")
    commands.export(run.path, "huggingface", tmp_path / "out", "final")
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

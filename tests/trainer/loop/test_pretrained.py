"""A run that names a pretrained model starts from all of it, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import anyrank
from anyrank.general_util.errors import UserError
from tests import chats
from tests.support import extended

STILL = ["trainer.max_steps=1", "optimizer.lr=0"]


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def start(train, base, tmp_path):
    def run(*more, classes=None, model=None):
        rows = [
            {"text": chats.word(n), "y": (classes or "a")[n % len(classes or "a")]}
            for n in range(12)
        ]
        path = chats.write_rows(tmp_path / "rows.jsonl", rows)
        overrides = chats.on_text(base, path, *STILL, *more, *["data.target=y"] * bool(classes))
        return train(*(model or overrides[:2]), *overrides[2:])

    return run


def edit_weights(base, change):
    file = base / "model.safetensors"
    save_file(change({n: v.clone() for n, v in load_file(file).items()}), file, {"format": "pt"})


def edit_config(base, **changes):
    file = base / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of the weights"),
        ({"tie_word_embeddings": False}, "lacks 1 of the weights.*lm_head"),
        ({"intermediate_size": 32}, "lacks 6 .* other sizes.*down_proj"),
        ({"num_hidden_layers": 1}, "no place for 9 of the weights"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(base, start, changes, error):
    edit_config(chats.save_base(base, "llama"), **changes)
    with pytest.raises(UserError, match=error):
        start()


def test_a_body_without_its_head_is_no_language_model_unless_asked_for(base, start, caplog):
    chats.save_base(base, "llama")
    transformers.AutoModel.from_pretrained(base, tie_word_embeddings=False).save_pretrained(base)
    with pytest.raises(UserError, match=r"lm_head.*\n.*ignore_mismatched_sizes"):
        start()
    assert start("+model.ignore_mismatched_sizes=true").status == "finished"
    assert start(classes="ab").status == "finished"
    assert caplog.text.count("The head starts anew") == 2


def test_weights_under_other_names_are_refused_however_the_model_is_named(base, start):
    chats.save_base(base, "llama")
    edit_weights(base, lambda weights: {f"net.{name}": weights[name] for name in weights})
    direct = ["model=custom", "model._target_=transformers.AutoModelForCausalLM.from_pretrained"]
    for model in (None, [*direct, f"+model._args_=[{base}]"]):
        with pytest.raises(UserError, match=r"lacks .* of the weights"):
            start(model=model)


def test_layers_may_be_left_out_on_purpose_and_old_masks_are_no_weights(base, start):
    chats.save_base(base, "llama")
    edit_weights(base, lambda weights: weights | {"model.layers.0.self_attn.bias": torch.ones(4)})
    stored = load_file(base / "model.safetensors")
    for more, layers in (([], 2), (["+model.num_hidden_layers=1"], 1)):
        model = anyrank.load_model(start(*more))
        assert len(model.model.layers) == layers
        assert model.lm_head.weight.equal(stored["model.embed_tokens.weight"])


@pytest.mark.extended
def test_stored_weights_make_up_for_those_that_the_base_lacks(base, start):
    chats.save_base(base, "llama")
    first = start()
    expected = load_file(base / "model.safetensors")["model.norm.weight"]
    edit_weights(base, lambda weights: {n: v for n, v in weights.items() if "norm" not in n})
    for run in (first, start(f"init_from={first.path}")):
        assert anyrank.load_model(run).model.norm.weight.equal(expected)
    with pytest.raises(UserError, match="lacks 5"):
        start(f"init_from={first.path}", "init_skip=[model.norm.*]")


def test_init_from_does_not_tie_two_different_weights(base, start, tmp_path):
    weights = load_file(chats.save_base(base, "llama") / "model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    save_file(weights | {"lm_head.weight": embeddings + 1}, tmp_path / "untied.safetensors")
    with pytest.raises(UserError, match="tied"):
        start(f"init_from={tmp_path / 'untied.safetensors'}")


@pytest.mark.parametrize(
    ("classes", "is_kept"), [(["Neg", "pos"], True), extended("01", True), (["cat", "dog"], False)]
)
def test_a_head_is_kept_only_for_its_own_classes(base, start, caplog, classes, is_kept):
    chats.save_base(base, "bert")
    kind = transformers.AutoModelForSequenceClassification
    published = kind.from_pretrained(base, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    published.save_pretrained(base)
    model = anyrank.load_model(start(classes=classes))
    assert model.classifier.weight.equal(published.classifier.weight) == is_kept
    assert ("The head starts anew" in caplog.text) != is_kept
    assert model.bert.pooler.dense.weight.equal(published.bert.pooler.dense.weight)

"""Models and collate functions from transformers train as in a plain loop, with their defaults."""

import pytest
import speakers
import texts
import torch
from torch.nn import functional as F

from anyrank.general_util import compat
from anyrank.general_util.errors import UserError
from anyrank.trainer.loop import auto
from tests.plain import ENGINES, assert_has_weights, own, plain_loop, whole
from tests.support import extended, weights_of

UNCUT = "trainer.micro_batch_size=null"


def config(model, *more, data="samples", collate="texts.pad"):
    splits = [f"data.{split}._target_=texts.{data}" for split in ("train", "test")]
    named = [f"model._target_=texts.{model}", f"data.collate._target_={collate}"]
    return own("Small", "Table", *named, *splits, *more)


def padded_loop(make):
    return plain_loop(make, texts.samples(), lambda model, batch: model(**batch).loss, texts.pad)


@pytest.mark.parametrize("task", ["causal_lm", "model_loss"])
def test_packed_samples_do_not_see_each_other(train, task):
    packing = "transformers.DataCollatorWithFlattening"
    run = train(*config("llama", f"task={task}", UNCUT, collate=packing))
    assert_has_weights(run.path, padded_loop(texts.llama))


@pytest.mark.parametrize(
    ("outputs", "labels", "precision"), [(3, "long", "bf16"), (1, "float", "fp32")]
)
def test_auto_halves_a_classifier_and_no_regression(train, monkeypatch, outputs, labels, precision):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    options = [
        f"+model.outputs={outputs}",
        f"+data.collate.dtype={labels}",
        "trainer.precision=auto",
    ]
    run = train(*config("llama_with_head", *options, collate="texts.pad_with_label"))
    assert (run.status, run.record["choices"]["precision"]) == ("finished", precision)


def test_recomputing_takes_a_model_that_caches_by_default(train):
    run = train(*config("llama", "task=causal_lm", "trainer.activation_checkpointing=true"))
    assert_has_weights(run.path, padded_loop(texts.llama))


@pytest.mark.parametrize("task", ["causal_lm", "model_loss"])
def test_a_routers_loss_is_trained_on_and_is_no_part_of_the_perplexity(train, task):
    run = train(*config("mixtral", f"task={task}", UNCUT, "trainer.eval_batch_size=41"))
    model = padded_loop(texts.mixtral)
    assert_has_weights(run.path, model)
    batch = whole(texts.samples(), texts.pad)
    outputs = model(**batch)
    entropy = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    assert run.metrics["test/loss"] == pytest.approx(outputs.loss.item(), rel=1e-4)
    assert run.metrics["test/perplexity"] == pytest.approx(entropy.exp().item(), rel=1e-4)
    assert train(*config("mixtral", f"task={task}")).status == "finished"  # It may be cut.


def test_causal_lm_does_not_shift_an_encoder_decoders_labels(train):
    with pytest.raises(UserError, match="task=seq2seq"):
        train(*config("t5", "task=causal_lm"))


def test_a_sample_of_two_tokens_is_no_pair(train):
    transforms = [f"data.{key}._target_=texts.as_sample" for key in ("transform", "eval_transform")]
    run = train(*config("llama", "task=causal_lm", *transforms, data="token_lists"))
    assert_has_weights(run.path, padded_loop(texts.llama))


def test_a_list_of_two_samples_is_no_pair(train):
    options = ["task=model_loss", "trainer.micro_batch_size=2"]
    run = train(*config("Listed", *options, data="token_lists", collate="texts.as_list"))
    expected = plain_loop(texts.Listed, texts.token_lists(), lambda m, b: m(b), texts.as_list)
    assert_has_weights(run.path, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [extended("part"), extended("all"), extended("lora")])
def test_half_precision_weights_get_masters_under_every_engine(on_ranks, tmp_path, kind):
    small = ["task=causal_lm", "optimizer.lr=1e-3", "optimizer.momentum=0", UNCUT]
    kinds = {"all": [], "part": ["freeze=[model.layers.0.*,*norm*]"], "lora": ["+model.lora=true"]}
    jobs = {
        f"{kind}-{engine}": config(
            "llama", *small, *kinds[kind], *ENGINES[engine], "+model.dtype=bfloat16"
        )
        for engine in ("ddp", "fsdp", "zero2", "zero3")
    }
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    torch.manual_seed(0)
    start = texts.llama("bfloat16").state_dict()
    name = "model.layers.1.mlp.up_proj.weight"
    for job in jobs:
        weights = weights_of(tmp_path / job)
        expected = weights_of(tmp_path / f"{kind}-ddp")
        assert {n: w.dtype for n, w in weights.items()} == {n: w.dtype for n, w in expected.items()}
        if kind != "lora":
            update = expected[name] - start[name]
            assert update.count_nonzero() > 0.9 * update.numel()
            assert (weights[name] - expected[name]).norm() < 0.05 * update.norm()
    if kind == "part":
        frozen = weights_of(tmp_path / "part-ddp")["model.layers.0.mlp.up_proj.weight"]
        assert frozen.dtype == torch.bfloat16


@pytest.mark.slow
def test_fsdp_takes_a_layers_outputs_being_changed_in_place(on_ranks, tmp_path):
    def loss(model, batch):
        logits = model(batch["input_ids"])
        return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    splits = [f"data.{split}._target_=speakers.answered" for split in ("train", "test")]
    keys = own("Small", "Table", "model._target_=speakers.InPlace", "task=causal_lm", *splits)
    assert on_ranks(2, {"run": [*keys, *ENGINES["fsdp"]]}) == {"run": None}
    assert_has_weights(tmp_path / "run", plain_loop(speakers.InPlace, speakers.answered(), loss))


@pytest.mark.slow
@pytest.mark.extended
def test_a_sharded_head_takes_its_loss_in_chunks(on_ranks, tmp_path):
    job = config("llama", "task=causal_lm", "imports=[tiny_chunks]", UNCUT)
    jobs = {name: [*job, *ENGINES[name]] for name in ("fsdp", "zero3")}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in jobs:
        assert_has_weights(tmp_path / name, padded_loop(texts.llama))

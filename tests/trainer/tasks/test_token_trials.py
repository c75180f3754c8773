"""What is tried on a language model before it trains, and what its step may cost."""

from functools import partial

import pytest
import speakers
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import anyrank
from anyrank.general_util import compat, trial
from anyrank.general_util.errors import RunError, UserError
from anyrank.trainer.engines.modules import count_work
from anyrank.trainer.loop import auto, parts
from tests import chats
from tests.plain import ENGINES, assert_has_weights, own, plain_loop
from tests.support import assert_identical

WATCH = "+callbacks.watch._target_=speakers.Watch"
ONE_STEP = ["trainer.max_steps=1", "trainer.micro_batch_size=null"]


def config(model, *more, task="causal_lm", **arguments):
    named = [f"model._target_=speakers.{model}", f"task={task}", "data.allow_overlap=true"]
    named += [f"data.{split}._target_=speakers.answered" for split in ("train", "test")]
    given = [f"+model.{key}={value}" for key, value in arguments.items()]
    return own("Small", "Table", *named, *given, *ONE_STEP, *more)


@pytest.mark.parametrize("kind", ["unmasked", "next", "gated", "in_evaluation", "in_training"])
def test_a_model_that_sees_later_tokens_is_refused(train, tmp_path, kind):
    """The gate is shut at the start, so only the evaluation can notice that leak."""
    with pytest.raises(UserError, match="sees the later tokens"):
        train(*config("Speaker", "optimizer.lr=30", kind=kind))
    assert (tmp_path / "run0/metrics.jsonl").exists() == (kind == "gated")


@pytest.mark.parametrize("kind", ["causal", "recurrent", "prompted"])
def test_a_model_that_only_seems_to_see_them_runs(train, kind):
    assert train(*config("Speaker", kind=kind)).status == "finished"


def test_that_check_gives_no_mask_to_a_model_that_takes_none(train, tmp_path):
    path = chats.write_rows(tmp_path / "rows.jsonl", [{"text": chats.word(n)} for n in range(20)])
    base = chats.save_base(tmp_path / "base", "llama")
    keys = [key for key in chats.on_text(base, path, *ONE_STEP) if not key.startswith("model")]
    keys += ["model=custom", "model._target_=speakers.InPlace", f"data.tokenizer={base}"]
    assert train(*keys, f"+model.size={len(chats.VOCABULARY)}").status == "finished"


@pytest.mark.parametrize("kind", ["remembering", "averaging"])
def test_that_check_leaves_no_trace_on_a_model_with_a_state(train, monkeypatch, kind):
    job = config("Speaker", "trainer.max_steps=2", "trainer.eval_every=1", kind=kind)
    checked = train(*job)
    monkeypatch.setattr(parts, "refuse_seeing_later_tokens", lambda *_: None)
    assert_identical(checked.path, train(*job).path)


@pytest.mark.slow
@pytest.mark.extended
def test_that_check_reaches_a_sharded_model(on_ranks, tmp_path):
    engines = {name: ENGINES[name] for name in ("fsdp", "zero2", "zero3")}
    engines["tensor"] = ["dist.tensor_parallel=2", "tensor_plan.column=[wide.0]"]
    engines["tensor"] += ["tensor_plan.row=[wide.2]"]
    twice = ["trainer.max_steps=2", "trainer.max_epochs=2"]  # It trains on after an evaluation.
    jobs = {
        f"{kind}-{name}": config("Widening", *twice, *keys, kind=kind)
        for kind in ("recurrent", "unmasked")
        for name, keys in engines.items()
    }
    errors = on_ranks(2, jobs | {"ddp": config("Widening", *twice, kind="recurrent")})
    for name in engines:
        assert "sees the later tokens" in errors[f"unmasked-{name}"]
        assert not errors[f"recurrent-{name}"]
        assert_has_weights(tmp_path / f"recurrent-{name}", anyrank.load_model(tmp_path / "ddp"))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "bert", "is_decoder": True},
        {"kind": "mistral", "sliding_window": 3, "dtype": "bfloat16", "attention_dropout": 0.3},
        {"kind": "mixtral", "router_jitter_noise": 0.1, "dtype": "bfloat16"},
        {"kind": "mamba"},
    ],
    ids=lambda options: options["kind"],
)
def test_decoders_of_transformers_run(train, monkeypatch, options):
    monkeypatch.setattr(trial, "_MOST_EXACT_PARAMETERS", 1)  # They are tried as large ones are.
    monkeypatch.setattr(trial, "_SKETCH_WIDTH", 8)
    run = train(*config("from_config", **options))
    assert run.status == "finished"


@pytest.mark.parametrize("pack", ["null", pytest.param("false", marks=pytest.mark.extended)])
def test_an_encoder_is_refused_on_text(train, tmp_path, pack):
    rows = chats.write_rows(tmp_path / "chats.jsonl", chats.chat_rows())
    keys = chats.on_text(chats.save_base(tmp_path / "b", "bert"), rows, f"data.pack={pack}")
    with pytest.raises(UserError, match=r"later tokens.*\n.*is_decoder"):
        train(*keys, "+model.ignore_mismatched_sizes=true")


def test_a_models_own_loss_is_refused_only_if_it_is_on_the_next_tokens(train):
    keys = ["data.collate._target_=texts.pad", "+task.count=next_tokens"]
    keys += [f"data.{split}._target_=texts.samples" for split in ("train", "test")]
    with pytest.raises(UserError, match="sees the later tokens"):
        train(*config("Scoring", *keys, task="model_loss", kind="unmasked", shift=1))
    run = train(*config("Scoring", *keys, task="model_loss", kind="unmasked", shift=0))
    assert run.status == "finished"


@pytest.mark.parametrize(("length", "longest_tried"), [("null", 16), (300, 300)])
def test_trials_take_short_samples_where_the_model_does(
    train, tmp_path, monkeypatch, length, longest_tried
):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    # The two linear layers alone do this much in a step, and a short sample a nineteenth of it.
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 16 * 300 * 128 * (128 + 32))
    keys = ["+data.train.length=300", "+data.test.length=300", "trainer.precision=auto"]
    run = train(*config("Noting", *keys, path=(path := tmp_path / "seen"), length=length))
    tried = path.read_text().partition("300 True")[0].split()[::2]
    assert max(map(int, tried)) == longest_tried
    assert run.record["choices"]["precision"] == "bf16"


def test_a_large_models_trial_reads_little_of_a_weight_and_counts_its_work(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_EXACT_PARAMETERS", 1000)
    model, rows = nn.Sequential(nn.Linear(900, 70), nn.Linear(70, 2)), torch.randn(3, 900)
    nn.init.constant_(model[0].weight[:, 64:], torch.nan)
    outputs, work = trial.try_on_copy(
        model, lambda copy: (copy(rows), count_work(lambda: copy(rows))), exact=False
    )
    assert outputs.isfinite().all() and work["0"] == pytest.approx(3 * 900 * 70, rel=0.1)
    rows[0, -1] += 1  # A leak may reach any feature.
    changed = trial.try_on_copy(model, lambda copy: copy(rows), exact=False)
    assert (changed != outputs).any(1).tolist() == [True, False, False]
    with pytest.raises(trial.TrialFailed, match="dtype"):
        trial.try_on_copy(model, lambda copy: copy[0](rows.bfloat16()), exact=False)


def test_a_trial_that_times_out_ends_the_run(train, monkeypatch):
    monkeypatch.setattr(trial, "_LIMIT_S", 1)
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    with pytest.raises(RunError, match="trial of the model on the CPU took over 1 s"):
        train(*config("Speaker", "trainer.precision=auto", kind="waiting"))


@pytest.mark.parametrize("packer", ["anyrank", "collator"])
def test_a_packed_row_of_16384_tokens_has_no_tensor_of_all_pairs(train, tmp_path, packer):
    sdpa = transformers.AttentionInterface()["sdpa"], transformers.AttentionMaskInterface()["sdpa"]
    if packer == "anyrank":
        rows = [{"text": chats.word(n).ljust(n % 2 * 200 + 154, "b")} for n in range(64)]
        path = chats.write_rows(tmp_path / "rows.jsonl", rows)
        keys = chats.on_text(chats.save_base(tmp_path / "base", "llama"), path, *ONE_STEP)
    else:
        keys = ["data.collate._target_=transformers.DataCollatorWithFlattening"]
        keys += ["+data.train.length=256", "+data.train.count=64"]
        keys = config("from_config", *keys, kind="llama")
    run = train(*keys, "trainer.batch_size=64", WATCH)
    assert run.record["choices"]["micro_batch_size"] == 64
    assert run.history()[0]["train/tokens"] > 16000
    assert 16384 * 16 * 4 <= speakers.Watch.largest <= 16384 * 256
    assert sdpa[0] is transformers.AttentionInterface()["sdpa"]
    assert sdpa[1] is transformers.AttentionMaskInterface()["sdpa"]


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)]
)
def test_experts_compute_in_the_runs_precision(train, precision, dtype):
    keys = config("from_config", f"trainer.precision={precision}", WATCH, kind="mixtral")
    run = train(*keys)
    assert {own for name, own in speakers.Watch.types if "grouped_mm" in name} == {dtype}
    model = plain_loop(
        lambda: speakers.from_config("mixtral"), speakers.answered(), lambda m, b: m(**b).loss
    )
    assert_has_weights(run.path, model, 0.01 if precision == "bf16" else 1e-5)


def test_a_cpu_takes_as_many_blocks_at_once_as_fit(train, tmp_path, monkeypatch):
    torch.randint(8, 20, [32 * 64]).numpy().astype("uint16").tofile(path := tmp_path / "t.bin")
    base = chats.save_base(tmp_path / "base", "llama")
    keys = chats.on_text(base, path, "data.dtype=uint16", "data.max_length=64", data="tokens")
    whole = train(*keys)
    monkeypatch.setattr(auto, "_ACTIVATION_BYTES_ON_CPU", 2**21)
    cut = train(*keys)
    sizes = [run.record["choices"] for run in (whole, cut)]
    assert sizes[0]["micro_batch_size"] == 16 and 1 < sizes[1]["micro_batch_size"] < 8
    assert_has_weights(cut.path, anyrank.load_model(whole))


@pytest.mark.extended
def test_a_compiled_model_attends_within_samples_and_is_not_compiled_for_each_row(
    train, tmp_path, monkeypatch
):
    graphs, lengths, plain = [], set(), F.scaled_dot_product_attention

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def attention(query, *others, **options):
        lengths.add(query.shape[2])
        return plain(query, *others, **options)

    class Counts(anyrank.Callback):
        def after_step(self, run):
            counts.append(len(graphs))

    counts, rows = [], chats.write_rows(tmp_path / "chats.jsonl", chats.chat_rows(128))
    keys = chats.on_text(chats.save_base(tmp_path / "base", "llama"), rows)
    expected = anyrank.load_model(train(*keys))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(speakers, "Counts", Counts, raising=False)
    run = train(*keys, "trainer.compile=true", "+callbacks.counts._target_=speakers.Counts")
    assert 0 < counts[2] == counts[-1] and len(counts) > 5 and max(lengths) < 64
    assert_has_weights(run.path, expected)

"""Runs on text equal the plain loop over padded batches of tokens that were made by hand."""

import csv
import json
import logging
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from rewinding import rewind

import anyrank
from anyrank.data.load import load_data
from anyrank.data.text import source as text
from anyrank.data.text.tokenizer import find_tokenizer
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.runs.stored_run import open_run
from anyrank.trainer.tasks import language, packing
from tests import chats
from tests.chats import EOS, by_hand, chat_rows, ids, on_text, pad, word, write_rows
from tests.plain import ENGINES, assert_has_weights, batches, own, plain_loop
from tests.support import ANYRANK, assert_identical, config_of, extended, run_command

WAYS = {
    "packed": [],
    "grouped": ["trainer.group_by_length=true"],
    "padded": ["data.pack=false"],
}
GENERATE = "+task.generate={max_new_tokens:8}"
RECORDING = "+metrics.texts._target_=recording.Texts"


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return lambda kind: (
        root / kind if (root / kind).exists() else chats.save_base(root / kind, kind)
    )


@pytest.fixture
def file(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", chat_rows())


def loop(folder, samples, head=transformers.AutoModelForCausalLM, **options):
    make = partial(head.from_pretrained, folder, **options)
    return plain_loop(make, samples, lambda model, batch: model(**batch).loss, pad)


def loaded(*keys, **context):
    """The splits and their description, at a fraction of a run's cost."""
    return load_data(check_config(config_of(*keys)), **context)


def log_of(run):
    return (run.path / "train.log").read_text()


def predicted(run, source):
    run_command(
        "predict", run.path, source, "--output", run.path.parent / "out.csv", "--device=cpu"
    )
    with (run.path.parent / "out.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def answers(model, prompts):
    """Each prompt's, generated alone."""
    found = []
    for prompt in prompts:
        options = {"max_new_tokens": 8, "eos_token_id": [EOS, chats.END]}
        said = model.generate(torch.tensor([prompt]), **options)[0].tolist()
        said = said[1 if model.config.is_encoder_decoder else len(prompt) :]
        found.append(chats.tokenizer().decode(said, skip_special_tokens=True).strip())
    return found


def prompt_of(row):
    return [*by_hand({"messages": row["messages"][:-1]})["input_ids"], chats.ASSISTANT]


@pytest.mark.parametrize(
    ("kind", "way", "rows", "logits"),
    [
        ("llama", "packed", 1, "none"),
        ("llama", "grouped", 4, "none"),
        ("llama", "padded", 16, "none"),
        ("mistral", "packed", 1, "none"),  # It sees only a window of each sample.
        ("cohere", "packed", 1, "counted"),  # It scales its logits.
        ("bloom", "packed", 4, "none"),  # Its packed samples would see each other.
    ],
)
def test_chats_train_as_padded_batches_do(train, base, file, monkeypatch, kind, way, rows, logits):
    monkeypatch.setattr(packing, "_PADDING_ON_CPU", 0)
    monkeypatch.setattr(language, "_LOGITS_ON_CPU", 1)
    monkeypatch.setattr(language, "_FEWEST_ROWS", 7)
    inputs, outputs = set(), []

    def watch(module, given, made):
        if isinstance(module, torch.nn.Embedding) and made.requires_grad:
            inputs.add(len(given[0]))
        if getattr(module, "out_features", 0) == len(chats.VOCABULARY) and made.requires_grad:
            outputs.append(made.numel() // module.out_features)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        run = train(*on_text(base(kind), file, *WAYS[way]))
    samples = list(map(by_hand, chat_rows()))
    assert_has_weights(run.path, loop(base(kind), samples))
    counted = sum(label != -100 for sample in samples for label in sample["labels"])
    assert max(inputs) == rows
    assert sum(outputs) == (counted if logits == "counted" else 0)
    assert run.history()[-1]["train/tokens"] == counted and run.history()[-1]["tokens_per_s"] > 0


def test_the_log_shows_a_sample_and_what_was_cut_and_a_changed_file_is_refused(
    train, base, tmp_path
):
    rows = [
        {"messages": chats.chat(*texts)} for texts in (["a", "b"], ["c", "d" * 9], ["e" * 9, "f"])
    ]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    keys = on_text(base("llama"), path, "data.max_length=9")
    run = train(*keys)
    assert r"<s><user>a<end>\n<assistant>⟦b<end>⟧\n" in log_of(run)
    assert "cut to 9 tokens: 2, left out with nothing to learn: 1" in log_of(run)
    write_rows(path, rows[::-1])
    with pytest.raises(UserError, match="the data has changed"):
        train(*keys, f"run_dir={run.path}", "trainer.max_epochs=2")


def test_max_tokens_ends_the_run_at_the_step_that_reaches_it(train, base, file):
    samples = list(map(by_hand, chat_rows()))
    totals = np.cumsum([(b["labels"] != -100).sum() for b in batches(samples, pad, epochs=3)])
    keys = [key for key in on_text(base("llama"), file) if "max_epochs" not in key]
    run = train(*keys, f"trainer.max_tokens={totals[3]}")
    assert (run.record["step"], run.history()[-1]["train/tokens"]) == (4, totals[3])
    keys.append(f"run_dir={run.path}")
    assert len(train(*keys, f"trainer.max_tokens={totals[3]}").record["attempts"]) == 1
    run = train(*keys, f"trainer.max_tokens={totals[3] + 1}")
    assert (run.record["step"], run.history()[-1]["train/tokens"]) == (5, totals[4])


@pytest.mark.extended
def test_max_tokens_counts_the_users_own_samples_too(train):
    named = ["model._target_=texts.llama", "data.collate._target_=texts.pad", "task=causal_lm"]
    named += [f"data.{split}._target_=texts.samples" for split in ("train", "test")]
    run = train(*own("Small", "Table", *named, "trainer.max_tokens=70", "trainer.log_every=1"))
    *_, before, last = [line["train/tokens"] for line in run.history() if "train/tokens" in line]
    assert before < 70 <= last
    with pytest.raises(UserError, match=r"max_tokens needs task=causal_lm"):
        train(*own("Small", "Table", "trainer.max_tokens=70"))


def test_a_new_model_is_pre_trained_on_token_files(train, base, tmp_path):
    tokens = np.random.default_rng(0).integers(1, 20, 41 * 6 + 3).astype(np.uint16)
    tokens.tofile(path := tmp_path / "train.bin")
    keys = ["data.dtype=uint16", "data.max_length=6", "model.pretrained=false"]
    keys = on_text(base("llama"), path, *keys, "+model.num_hidden_layers=1", data="tokens")
    run = train(*keys, "trainer.max_epochs=2", "trainer.max_tokens=205")
    config = transformers.AutoConfig.from_pretrained(base("llama"), num_hidden_layers=1)
    blocks = [
        dict.fromkeys(("input_ids", "labels"), own) for own in tokens[:-3].reshape(-1, 6).tolist()
    ]
    make = partial(transformers.AutoModelForCausalLM.from_config, config)
    assert_has_weights(run.path, plain_loop(make, blocks, lambda m, b: m(**b).loss, pad))
    with pytest.raises(UserError, match=r"vocabulary has 20\.\n.*data.dtype"):
        train(*keys, "data.dtype=uint32", f"data.path={_doubled(path)}")


def _doubled(path):
    (other := path.with_name("twice.bin")).write_bytes(2 * path.read_bytes())
    return other


def test_text_and_tokens_are_sources_of_one_mixture(train, base, file, tmp_path):
    np.save(tmp_path / "web.npy", np.random.default_rng(0).integers(8, 20, 4000))
    sources = [f"+data.train.chat.path={file}", f"+data.train.web.path={tmp_path / 'web.npy'}"]
    held_out = write_rows(tmp_path / "held.jsonl", chat_rows(5, repeats=2))
    sources += ["data.weights={chat:3,web:1}", f"+data.val.chat.path={held_out}"]
    keys = on_text(base("llama"), None, *sources, "data.max_length=50", "trainer.max_steps=2")
    line = (run := train(*keys)).history()[0]
    assert (line["train/chat/samples"], line["train/web/samples"]) == (24, 8)
    assert 8 * 49 + 24 * 2 <= line["train/tokens"] <= 8 * 49 + 24 * 14
    assert run.metrics["val/chat/count"] == 5


def test_a_large_corpus_holds_out_spaced_samples(train, base, file, monkeypatch):
    monkeypatch.setattr(text, "_MAX_LISTED_SAMPLES", 10)
    run = train(*on_text(base("llama"), file, "data.val_fraction=null", "data.allow_overlap=true"))
    samples = [by_hand(row) for n, row in enumerate(chat_rows()) if n not in (10, 20, 30, 40)]
    assert_has_weights(run.path, loop(base("llama"), samples))
    assert run.metrics["val/count"] == 4


def test_a_chat_model_generates_in_evaluation_and_in_predict(train, base, tmp_path):
    rows = [{"messages": chats.chat(word(n), "b" * (1 + n % 2))} for n in range(41)]
    path, test = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[:7])
    keys = [GENERATE, RECORDING, f"data.test_path={test}", "trainer.max_epochs=4"]
    run = train(*on_text(base("llama"), path, *keys, "data.allow_overlap=true"))
    said = answers(anyrank.load_model(run), map(prompt_of, rows[:7]))
    wanted = [row["messages"][1]["content"] for row in rows[:7]]
    hits = np.mean([one == other for one, other in zip(said, wanted, strict=True)])
    assert 0 < run.metrics["test/exact_match"] == pytest.approx(hits)
    assert run.metrics["test/texts"] == _checksum(said, wanted)
    (tmp_path / "new.txt").write_text("".join(f"{word(n)}\n" for n in range(7)))
    for source in (tmp_path / "new.txt", test, "test"):
        assert [row["prediction"] for row in predicted(run, type(test)(source))] == said

    run_command("export", run.path, "--format=huggingface", "--output", tmp_path / "out")
    pipeline = transformers.pipeline("text-generation", tmp_path / "out", device="cpu")
    (found,) = pipeline(rows[1]["messages"][:1], max_new_tokens=8, do_sample=False)
    assert found["generated_text"][-1]["content"] == said[1]


def _checksum(said, wanted):
    import recording

    (metric := recording.Texts()).reset()
    metric.update(said, wanted)
    return metric.compute()


def pairs(count=41):
    return [{"prompt": word(n), "completion": word(n + 3)[:4]} for n in range(count)]


def test_an_encoder_decoder_learns_from_pairs(train, base, tmp_path):
    path, test = (
        write_rows(tmp_path / "a.jsonl", pairs()),
        write_rows(tmp_path / "b.jsonl", pairs(5)),
    )
    keys = ["task=seq2seq", GENERATE, RECORDING, f"data.test_path={test}"]
    run = train(*on_text(base("t5"), path, *keys, "data.allow_overlap=true"))
    samples = [
        {"input_ids": [*ids(row["prompt"]), EOS], "labels": [*ids(row["completion"]), EOS]}
        for row in pairs()
    ]
    model = loop(base("t5"), samples, transformers.AutoModelForSeq2SeqLM)
    assert_has_weights(run.path, model)
    assert run.metrics["test/loss"] == pytest.approx(model(**pad(samples[:5])).loss.item(), 1e-4)
    said = answers(model, [sample["input_ids"] for sample in samples[:5]])
    assert run.metrics["test/texts"] == _checksum(said, [row["completion"] for row in pairs(5)])
    assert [row["prediction"] for row in predicted(run, test)] == said


def test_a_csv_is_classified_and_the_export_names_the_classes(train, base, tmp_path, capfd):
    names, path = ["bad", "good", "so-so"], tmp_path / "reviews.csv"
    lines = [f"{n},{word(n)},{names[-n % 3]}\n" for n in range(41)]
    path.write_text("".join(["id,Review,mood\n", *lines, "41,abc,\n"]))
    run = train(*on_text(base("bert"), path, "data.text=review", "data.target=mood"))
    samples = [{"input_ids": [1, *ids(word(n)), EOS], "labels": -n % 3} for n in range(41)]
    head = transformers.AutoModelForSequenceClassification
    model = loop(base("bert"), samples, head, num_labels=3)
    assert_has_weights(run.path, model)

    (tmp_path / "new.csv").write_text("review\n" + "".join(f"{word(n)}\n" for n in range(9)))
    rows, chances = (
        predicted(run, tmp_path / "new.csv"),
        model(**pad(samples[:9])).logits.softmax(1),
    )
    assert [row["label"] for row in rows] == [names[n] for n in chances.argmax(1)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        chances.amax(1).tolist(), 1e-4
    )
    run_command("export", run.path, "--format=huggingface", "--output", tmp_path / "out")
    (found,) = transformers.pipeline("text-classification", tmp_path / "out", device="cpu")(word(4))
    assert found["label"] == rows[4]["label"]
    assert found["score"] == pytest.approx(float(rows[4]["probability"]), 1e-4)

    (tmp_path / "other.csv").write_text("".join(["id,review,mood\n", *lines[1:3]]))
    assert run_command("evaluate", run.path, f"data.path={tmp_path / 'other.csv'}") == 0
    metrics = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert metrics["test/loss"] == pytest.approx(model(**pad(samples[1:3])).loss.item(), 1e-4)


@pytest.mark.extended
def test_a_number_is_learnt_from_text(train, base, tmp_path):
    rows = [{"text": word(n), "score": n / 41} for n in range(41)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    keys = ["task=regression", "+task.loss=mse", "data.target=score", "optimizer.lr=0.1"]
    run = train(*on_text(base("bert"), path, *keys))
    samples = [{"input_ids": [1, *ids(row["text"]), EOS], "labels": row["score"]} for row in rows]
    head = transformers.AutoModelForSequenceClassification
    model = loop(base("bert"), samples, head, num_labels=1)
    assert_has_weights(run.path, model)
    expected = model(**pad(samples)).logits.flatten().tolist()
    assert [float(row["prediction"]) for row in predicted(run, path)] == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize(
    ("collate", "is_found"),
    [("recording.Holding", True), ("texts.pad", False)],
)
def test_the_export_has_the_tokenizer_of_a_collate_function(
    train, tmp_path, caplog, collate, is_found
):
    named = [
        "model._target_=texts.llama",
        f"data.collate._target_={collate}",
        "trainer.max_steps=1",
    ]
    named += [f"data.{split}._target_=texts.samples" for split in ("train", "test")]
    run = train(*own("Small", "Table", *named, "trainer.micro_batch_size=null"))
    with caplog.at_level(logging.INFO):
        run_command("export", run.path, "--format=huggingface", "--output", tmp_path / "out")
    assert ("No tokenizer was found" in caplog.text) != is_found
    if is_found:
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("w5") == [5]


def test_a_tokenizer_is_found_among_the_names_that_a_function_uses():
    keys = own("Small", "Table", "data.collate._target_=recording.using_global")
    assert find_tokenizer(check_config(config_of(*keys)), None).encode("w5") == [5]


@pytest.mark.parametrize(
    ("kind", "keys", "error"),
    [
        ("llama", ["+model.lora.rank=4"], "model.lora.rank is no key"),
        (
            "llama",
            ["task=causal_lm", "+task.generate.max_new_token=4"],
            "Did you mean max_new_tokens",
        ),
        ("gpt2", ["data.max_length=64"], "Set data.max_length=16"),
    ],
)
def test_a_mistake_is_explained(train, base, file, kind, keys, error):
    with pytest.raises(UserError, match=error):
        train(*on_text(base(kind), file, *keys))


@pytest.mark.parametrize(
    ("key", "error"),
    [
        ("model.path=nowhere/at/all", "cannot load the tokenizer of nowhere"),
        ("model.path=null", "Add model.path=NAME"),
        ("task=seq2seq", "has no 'prompt'"),
        ("task=classification", "data.target=COLUMN"),
        ("+data.val.other.pth=a", "has pth.\nGive it a path"),
    ],
)
def test_data_that_cannot_be_loaded_is_explained(base, file, key, error):
    with pytest.raises(UserError, match=error):
        loaded(*on_text(base("llama"), file, key))


@pytest.mark.parametrize("way", ["packed", extended("grouped"), extended("padded")])
def test_a_run_resumes_bit_for_bit(train, base, file, tmp_path, way):
    keys = ["+model.lora={r:2,lora_dropout:0.3}", "trainer.checkpoint_every=1", *WAYS[way]]
    run = train(*(keys := on_text(base("llama"), file, *keys)))
    rewind(run.path, 1, tmp_path / "resumed")
    assert_identical(train(*keys, f"run_dir={tmp_path / 'resumed'}").path, run.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "resumes_all"),
    [("fsdp", False), extended("fsdp", True)]
    + [extended(engine, False) for engine in ("ddp", "zero2", "zero3", "bitwise")],
)
def test_two_ranks_agree_resume_and_generate(on_ranks, base, file, tmp_path, engine, resumes_all):
    # Of five samples in passes of two, one rank gets a filler. The answers differ in length.
    test = write_rows(tmp_path / "test.jsonl", held_out := chat_rows(5, repeats=2))
    keys = ["task=causal_lm", GENERATE, RECORDING, f"data.test_path={test}", *ENGINES[engine]]
    keys = on_text(base("llama"), file, *keys, "trainer.eval_batch_size=2")
    jobs = {way: [*keys, *WAYS[way], "trainer.checkpoint_every=1"] for way in WAYS}
    resumed = list(WAYS) if resumes_all else ["packed"]
    jobs |= {f"{way}-resumed": [f"from={way}:2", *jobs[way]] for way in resumed}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    model = loop(base("llama"), list(map(by_hand, chat_rows())))
    said = answers(model, map(prompt_of, held_out))
    assert len(set(map(len, said))) > 1
    for way in resumed:
        assert_identical(tmp_path / f"{way}-resumed", tmp_path / way)
    for way in WAYS:
        assert_has_weights(tmp_path / way, model)
        wanted = [row["messages"][-1]["content"] for row in held_out]
        assert open_run(tmp_path / way).metrics["test/texts"] == _checksum(said, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
@pytest.mark.extended
def test_a_users_task_generates_texts_of_other_lengths_on_each_rank(
    on_ranks, train, tmp_path, engine
):
    named = ["model._target_=texts.llama", "data.collate._target_=texts.pad", RECORDING]
    named += [f"data.{split}._target_=texts.samples" for split in ("train", "test")]
    named += ["task=custom", "task._target_=recording.Generating", "data.test_size=7"]
    keys = own("Small", "Table", *named, "trainer.max_steps=1", "trainer.micro_batch_size=null")
    keys.append("trainer.eval_batch_size=1")
    assert on_ranks(2, {"sharded": [*keys, *ENGINES[engine]]}) == {"sharded": None}
    assert open_run(tmp_path / "sharded").metrics == pytest.approx(train(*keys).metrics, 1e-4)


@pytest.mark.extended
@pytest.mark.parametrize(
    "key",
    ["trainer.activation_checkpointing=true", "engine=data_parallel", "trainer.micro_batch_size=3"],
)
def test_packing_goes_with_other_settings(train, base, file, key):
    run = train(*on_text(base("llama"), file, key))
    assert_has_weights(run.path, loop(base("llama"), list(map(by_hand, chat_rows()))))


@pytest.mark.slow
@pytest.mark.extended
def test_a_run_on_text_is_verified_forked_and_replayed(spawn, train, base, file, tmp_path):
    keys = on_text(base("llama"), file, "+model.lora.r=2", "trainer.max_tokens=200")
    run = train(*keys)
    spawn(*ANYRANK, "replay", run.path, "--step", "2").finish()
    spawn(*ANYRANK, "fork", run.path, "--step", "1", "run_dir=fork").finish()
    assert_has_weights(tmp_path / "fork", anyrank.load_model(run), 0)
    spawn(*ANYRANK, "verify", *keys).finish()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_chats_train_and_generate_on_a_gpu(train, base, file, tmp_path, precision):
    test = write_rows(tmp_path / "test.jsonl", held_out := chat_rows(3, repeats=2))
    keys = ["task=causal_lm", GENERATE, f"data.test_path={test}", "trainer.device=cuda"]
    run = train(*on_text(base("llama"), file, *keys, f"trainer.precision={precision}"))
    model = loop(base("llama"), list(map(by_hand, chat_rows())))
    assert_has_weights(run.path, model, 1e-4 if precision == "fp32" else 0.03)
    assert run.metrics["test/count"] == len(held_out) and "test/exact_match" in run.metrics

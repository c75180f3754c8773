"""A run on text loses none of it, and reads it the same way in training and ever after."""

import datetime
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from rewinding import rewind

import anyrank
from anyrank.data.tables.labels import fits_head
from anyrank.data.text import source as text
from anyrank.data.text import tokenizer
from anyrank.general_util.errors import UserError
from tests import chats
from tests.chats import BOS, by_hand, chat, chat_rows, ids, on_text, word, write_rows
from tests.data.text.test_text import (
    GENERATE,
    RECORDING,
    _checksum,
    answers,
    loaded,
    loop,
    predicted,
)
from tests.plain import assert_has_weights
from tests.support import assert_identical, run_command

BRIEF = "trainer.max_steps=1"


@pytest.fixture
def base(tmp_path):
    """A model of the test's own, which it may change. The keys go into its config."""

    def save(kind, **keys):
        folder = chats.save_base(tmp_path / kind, kind)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | keys))
        return folder

    return save


def sizes_of(*keys):
    return loaded(*keys)[1].sizes


def learnt_tokens(run):
    return max(line.get("train/tokens", 0) for line in run.history())


def test_long_documents_and_chats_are_learnt_whole(train, base, tmp_path):
    rows = [{"text": "".join(word(n + k) for k in range(20))} for n in range(3)]
    rows += [{"messages": chat(*(word(n + k) for k in range(8)))} for n in range(3)]
    run = train(*on_text(base("gpt2"), write_rows(tmp_path / "a.jsonl", rows)))
    said = [row["text"] for row in rows[:3]]
    said += [turn["content"] for row in rows[3:] for turn in row["messages"][1::2]]
    assert learnt_tokens(run) == sum(len(one) + 1 for one in said)


@pytest.mark.parametrize("count", [1, 6])
def test_the_pieces_of_a_document_stay_on_one_side_if_there_are_others(base, tmp_path, count):
    letters = np.random.default_rng(0).choice(list("abcdefgh"), (count, 280))
    path = write_rows(tmp_path / "a.jsonl", [{"text": "".join(row)} for row in letters])
    sizes = sizes_of(*on_text(base("gpt2"), path, "data.val_fraction=null"))
    assert sizes == ({"train": 18, "val": 2} if count == 1 else {"train": 100, "val": 20})


def test_labelled_text_is_cut_unasked_only_in_a_few_rows(base, tmp_path):
    folder = base("bert", max_position_embeddings=16)

    def keys(long_rows):
        rows = [{"text": word(n) + "b" * 20 * (n < long_rows), "y": n % 2} for n in range(12)]
        return on_text(folder, write_rows(tmp_path / "a.jsonl", rows), "data.target=y")

    splits, _ = loaded(*keys(2))
    assert (len(splits["train"]), splits["train"].dataset.lengths.max()) == (12, 16)
    with pytest.raises(UserError, match=r"(?s)8 of the 12 rows.*data.max_length=16"):
        loaded(*keys(8))
    assert sizes_of(*keys(8), "data.max_length=16") == {"train": 12}


def test_a_prompt_is_cut_only_when_asked_and_beyond_the_models_room(train, base, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": word(n)} for n in range(9)])
    run = train(*on_text(base("llama", max_position_embeddings=40), path, BRIEF))
    model, source, output = anyrank.load_model(run), tmp_path / "new.jsonl", tmp_path / "out.csv"

    def predict(prompt, *keys):
        write_rows(source, [{"text": prompt}])
        run_command(
            "predict", run.path, source, GENERATE, *keys, "--output", output, "--device=cpu"
        )
        return output.read_text(encoding="utf-8-sig").splitlines()[1].removeprefix("0,")

    fitting, long = "abcdefgh" * 4, "abcdefgh" * 6
    expected = answers(model, [[BOS, *ids(fitting)], [BOS, *ids(long[-7:])]])
    assert predict(fitting, "data.max_length=8") == predict(f"<s>{fitting}") == expected[0]
    assert predict(long, "data.max_length=8") == expected[1]
    with pytest.raises(UserError, match=r"line 1 of .* more tokens than the 40"):
        predict(long)


def test_plain_questions_get_the_template_of_a_run_on_chats(train, base, tmp_path, capfd):
    rows = [{"messages": chat(word(n), word(n + 1))} for n in range(12)]
    run = train(*on_text(base("llama"), write_rows(tmp_path / "a.jsonl", rows), BRIEF, GENERATE))
    pairs = [("hhhab", "cc"), ("hhhba", "d"), ("ggg", "e")]
    (plain := tmp_path / "b.csv").write_text(
        "Prompt,completion\n" + "".join(f"{q},{a}\n" for q, a in pairs)
    )
    model = anyrank.load_model(run)
    samples = [by_hand({"messages": chat(*pair)}) for pair in pairs]
    prompts = [one["input_ids"][: one["input_ids"].index(chats.ASSISTANT) + 1] for one in samples]
    assert [row["prediction"] for row in predicted(run, plain)] == answers(model, prompts)
    assert run_command("evaluate", run.path, f"data.test_path={plain}") == 0
    loss = json.loads(capfd.readouterr().out.splitlines()[-1])["test/loss"]
    assert loss == pytest.approx(model(**chats.pad(samples)).loss.item(), 1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_answers_are_compared_as_they_are_written(train, base, tmp_path, kind):
    def rows(*said):
        if kind == "t5":
            return [{"prompt": word(n) * 2, "completion": one} for n, one in enumerate(said)]
        return [{"messages": chat("h", "g", word(n) * 2, one)} for n, one in enumerate(said)]

    wanted = ["b{c", "猫", "d" * 30]
    path = write_rows(tmp_path / "a.jsonl", rows(*"abcdefgh"))
    keys = [
        GENERATE,
        RECORDING,
        f"data.test_path={write_rows(tmp_path / 'b.jsonl', rows(*wanted))}",
    ]
    run = train(*on_text(base(kind), path, BRIEF, *keys, "data.max_length=24"))
    said = [row["prediction"] for row in predicted(run, tmp_path / "b.jsonl")]
    assert run.metrics["test/texts"] == _checksum(said, wanted)


def test_a_pad_token_beyond_the_models_vocabulary_is_not_used(train, base, tmp_path):
    folder, padding = base("llama"), chats.tokenizer()
    padding.add_special_tokens({"pad_token": "<blank>"})
    padding.save_pretrained(folder)
    path = write_rows(tmp_path / "a.jsonl", chat_rows())
    run = train(*on_text(folder, path, "data.pack=false", GENERATE))
    assert_has_weights(run.path, loop(folder, list(map(by_hand, chat_rows()))))
    assert len(predicted(run, path)) == 41


HEAD = ["positive", "negative", "neutral"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = chats.save_base(tmp_path_factory.mktemp("classifier") / "bert", "bert")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    (head := load(folder, id2label=dict(enumerate(HEAD)))).save_pretrained(folder)
    return folder, head.classifier.weight


def on_labels(folder, path, labels):
    lines = [f"{word(n)},{label}\n" for n, label in enumerate(labels.split() * 2)]
    path.write_text("".join(["text,y\n", *lines]))
    return on_text(folder, path, "data.target=y", BRIEF, "optimizer.lr=1e-12")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("Negative Neutral Positive", "Positive Negative Neutral"),
        ("negative positive", "positive negative neutral"),
        ("neg neu pos", "pos neg neu"),
        ("mixed negative positive", "positive negative mixed"),
        ("2.0 1.0 0.0 NA", "0 1 2"),
        ("0 2", "0 2"),
        ("0 1", "0 1"),
        ("spam neutral", "neutral spam"),
    ],
)
def test_a_classifiers_outputs_keep_their_meaning(classifier, tmp_path, labels, classes):
    _, info = loaded(*on_labels(classifier[0], tmp_path / "a.csv", labels))
    assert info.classes == classes.split()
    assert info.sizes["train"] == 2 * len(set(labels.split()) - {"NA"})
    assert len(info.classes) < 3 or fits_head(HEAD, info.classes)


@pytest.mark.parametrize("labels", ["neg neu pos", "spam neutral"])
def test_a_classifiers_head_is_kept_if_the_classes_fit_it(train, classifier, tmp_path, labels):
    run = train(*on_labels(classifier[0], tmp_path / "a.csv", labels))
    weight = anyrank.load_model(run).classifier.weight
    assert len(weight) == len(labels.split())
    assert len(weight) < 3 or torch.allclose(weight, classifier[1])


def test_an_empty_column_of_text_is_refused_but_not_a_few_empty_rows(train, base, tmp_path, capfd):
    def file(name, texts):
        return write_rows(tmp_path / name, [{"text": t, "y": n % 2} for n, t in enumerate(texts)])

    folder, empty = base("bert"), file("empty.jsonl", [None, " "] * 6)
    with pytest.raises(UserError, match=r"all 12 rows .* 'text' is empty"):
        loaded(*on_text(folder, empty, "data.target=y"))
    run = train(*on_text(folder, file("a.jsonl", ["", *map(word, range(9))]), "data.target=y"))
    with pytest.raises(UserError, match=r"all 12 rows .* 'text' is empty"):
        predicted(run, empty)
    assert run_command("evaluate", run.path, f"data.path={empty}") == 2
    assert "'text' is empty" in capfd.readouterr().err
    assert len(predicted(run, file("few.jsonl", [""] * 3))) == 3


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_the_length_limit_is_the_longest_row_that_the_model_takes(kind):
    sizes = {"vocab_size": 9, "hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=16, **sizes)
    model, limit = transformers.AutoModel.from_config(config), tokenizer.length_limit(config)
    assert model(torch.full((1, limit), 5)).last_hidden_state.shape[1] == limit
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_predictions_have_the_numbers_of_their_rows(train, base, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "text,y\n" + "".join(f"{word(n)},{n % 2}\n" for n in range(9))
    )
    (test := tmp_path / "b.csv").write_text("text,y\nhh,\nhg,1\ngg,NA\n,0\n")
    run = train(*on_text(base("bert"), path, "data.target=y", BRIEF, f"data.test_path={test}"))
    assert [row["input"] for row in predicted(run, Path("test"))] == ["1", "3"]
    assert [row["input"] for row in predicted(run, test)] == ["0", "1", "2", "3"]


def test_a_run_keeps_its_tokenizer_and_its_date(train, base, tmp_path, monkeypatch):
    def set_day(day):
        date = SimpleNamespace(today=lambda: datetime.date(2020, 2, day))
        monkeypatch.setattr(text, "datetime", SimpleNamespace(date=date))

    words, path = tmp_path / "words", write_rows(tmp_path / "a.jsonl", chat_rows())
    chats.tokenizer("{{ 'a' * strftime_now('%d')|int }}" + chats.TEMPLATE).save_pretrained(words)
    keys = on_text(
        base("llama"), path, f"data.tokenizer={words}", "trainer.checkpoint_every=1", GENERATE
    )
    set_day(2)
    run = train(*keys)
    assert "aa<s><user>" in (run.path / "train.log").read_text()
    said = predicted(run, path)
    set_day(5)
    chats.tokenizer(chats.TEMPLATE.replace("<s>", "")).save_pretrained(words)
    shutil.rmtree(tmp_path / "cache")
    rewind(run.path, 1, tmp_path / "resumed")
    assert run_command("resume", tmp_path / "resumed") == 0
    assert_identical(tmp_path / "resumed", run.path)
    assert predicted(run, path) == said
    shutil.rmtree(next(run.path.glob("tokenizer-*")))
    with pytest.raises(UserError, match="is not the one that the run began with"):
        predicted(run, path)


def test_the_models_options_for_the_hub_reach_its_tokenizer(base, tmp_path, monkeypatch):
    folder, load, options = base("llama"), tokenizer._load, {}
    monkeypatch.setattr(tokenizer, "_load", lambda *a: options.update({a[0]: a[1]}) or load(*a))
    chats.tokenizer().save_pretrained(words := tmp_path / "words")
    keys = on_text(folder, write_rows(tmp_path / "a.jsonl", chat_rows()), BRIEF)
    for name in (folder, words):
        loaded(
            *keys, "+model.revision=old", "+model.local_files_only=true", f"data.tokenizer={name}"
        )
        assert options[str(name)]["local_files_only"]
        assert options[str(name)].get("revision") == ("old" if name == folder else None)


@pytest.mark.parametrize(
    ("names", "keys", "sizes"),
    [
        ("train val", [], {"train": 10, "val": 20}),
        ("web_train_0 web_train_1 web_test_0", [], {"train": 30, "test": 30}),
        ("a b", ["data.val_path={}/b.npy"], {"train": 10, "val": 20}),
        ("train val", ["data.val_path={}"], {"train": 10, "val": 20}),
        ("interval latest", [], {"train": 30}),
    ],
)
def test_a_folder_of_tokens_holds_its_val_and_test_files_out(base, tmp_path, names, keys, sizes):
    (folder := tmp_path / "tokens").mkdir()
    for number, name in enumerate(names.split(), 1):
        np.save(folder / name, np.random.default_rng(number).integers(8, 20, 80 * number))
    keys = [key.format(folder) for key in keys]
    keys = on_text(base("llama"), folder, "data.max_length=8", *keys, data="tokens")
    assert sizes_of(*keys) == sizes

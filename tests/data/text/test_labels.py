"""Pairs of sentences, several labels, groups and times, against transformers and a plain loop."""

import json
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
import transformers
from tokenizers import processors

from anyrank.data.load import load_data
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.runs.run_folder import Record
from tests import chats
from tests.chats import on_text, word, write_rows
from tests.data.text.test_text import predicted
from tests.plain import assert_has_weights, plain_loop
from tests.support import assert_identical, config_of, run_command

ROWS = [
    {"a": word(n) + word(n // 8), "b": word(n // 2 + 3), "y": int(n % 4 == 0), "z": n % 3 > 0}
    | {"author": f"P{n // 4}", "day": f"2024-01-{n // 2 + 1:02}"}
    for n in range(40)
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = chats.save_base(tmp_path_factory.mktemp("pairs") / "bert", "bert")
    tokenizer, marks = chats.tokenizer(), [("<s>", chats.BOS), ("</s>", chats.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", marks
    )
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def loaded(bert, path, *keys, **context):
    return load_data(check_config(config_of(*on_text(bert, path, "data.text=a", *keys))), **context)


def test_pairs_with_several_labels_train_and_predict_as_in_transformers(train, bert, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [ROWS[0] | {"z": None}, *ROWS])
    keys = "data.text=[a,b]", "data.target=[y,z]", "data.max_length=12"
    run, tokenizer = train(*on_text(bert, path, *keys)), transformers.AutoTokenizer
    encode = partial(tokenizer.from_pretrained(bert), padding=True, truncation=True, max_length=12)

    def batch_of(rows):
        batch = encode([row["a"] for row in rows], [row["b"] for row in rows], return_tensors="pt")
        assert batch["token_type_ids"].any()
        return {**batch, "labels": torch.tensor([[row["y"], row["z"]] for row in rows]).float()}

    make = partial(transformers.AutoModelForSequenceClassification.from_pretrained, bert)
    model = plain_loop(make, ROWS, lambda model, batch: model(**batch).loss, batch_of)
    assert_has_weights(run.path, model)
    expected = model.eval()(**batch_of(ROWS)).logits.sigmoid()
    found = [[float(row[f"probability_{name}"]) for name in "yz"] for row in predicted(run, path)]
    torch.testing.assert_close(torch.tensor(found[1:]), expected, atol=1e-4, rtol=0)
    other = write_rows(tmp_path / "b.jsonl", [row | {"a": row["a"] + "h"} for row in ROWS[:9]])
    assert run_command("evaluate", run.path, f"data.path={other}") == 0


def test_a_large_amount_is_standardised_unless_the_weights_know_it_as_it_is(train, bert, tmp_path):
    rows = [row | {"price": 200 + 300 * row["y"]} for row in ROWS]
    path, keys = write_rows(tmp_path / "a.jsonl", rows), ("data.target=price", "task=regression")
    splits, info = loaded(bert, path, *keys)
    targets = splits["train"].dataset.targets
    assert (targets.mean(), targets.std()) == pytest.approx((0, 1), abs=1e-6)
    plain = replace(info, labels=None, checksums=None)
    for context in ({"initial": plain}, {"stored": Record(data=asdict(plain))}):
        splits, info = loaded(bert, path, *keys, **context)
        assert (set(splits["train"].dataset.targets), info.labels) == ({200, 500}, None)
    assert loaded(bert, path, "data.target=y", "task=regression")[1].labels is None
    run = train(*on_text(bert, path, "data.text=a", "data.val_fraction=0.2", *keys))
    assert all(100 < float(row["prediction"]) < 600 for row in predicted(run, path))
    assert run_command("evaluate", run.path) == 0


@pytest.mark.parametrize("level", [0, 5])
def test_amounts_that_hardly_differ_are_standardised(level, bert, tmp_path):
    rows = [row | {"rate": level + row["y"] / 1000} for row in ROWS]
    path = write_rows(tmp_path / "a.jsonl", rows)
    targets = loaded(bert, path, "data.target=rate", "task=regression")[0]["train"].dataset.targets
    assert (targets.mean(), targets.std()) == pytest.approx((0, 1), abs=1e-6)


def test_fractions_are_amounts_unless_the_task_says_otherwise(train, bert, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [row | {"score": row["y"] / 2} for row in ROWS])
    keys = on_text(bert, path, "data.text=a", "data.target=score")
    assert_identical(train(*keys).path, train(*keys, "task=regression").path)
    assert loaded(bert, path, "data.target=score", "task=classification")[1].classes == ["0", "0.5"]


def test_new_classes_need_init_skip(bert, tmp_path):
    def load(names, *keys, **context):
        rows = [row | {"mood": names.split()[n % 3]} for n, row in enumerate(ROWS)]
        path = write_rows(tmp_path / "a.jsonl", rows)
        return loaded(bert, path, "data.target=mood", *keys, **context)[1]

    first = load("mid neg pos")
    assert load("Pos Neg Neg", initial=first).classes == ["mid", "neg", "pos"]
    with pytest.raises(UserError, match="know no class 'zzz' of 'mood'"):
        load("mid pos zzz", initial=first)
    keys = "init_from=earlier", "init_skip=[classifier.*]"
    assert load("mid pos zzz", *keys, initial=first).classes == ["mid", "zzz", "pos"]


def test_text_is_split_by_class_group_and_time(bert, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [ROWS[0] | {"y": None}, *ROWS])

    def val(*keys):
        splits, info = loaded(bert, path, "data.target=y", "data.val_fraction=0.2", *keys)
        assert info.class_counts == [24, 8]
        return splits["val"].indices.tolist()

    assert sum(ROWS[n]["y"] for n in val()) == 2
    assert len({ROWS[n]["author"] for n in val("data.group=author")}) == 2
    assert val("data.time=day") == list(range(32, 40))
    held_out = write_rows(tmp_path / "b.jsonl", [ROWS[5] | {"a": "hhh"}])
    info = loaded(bert, path, "data.target=y", "data.group=author", f"data.test_path={held_out}")[1]
    assert info.overlap["test"] == {"is_leak": True, "share": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.text=[a,b]"], "or two with a data.target"),
        (["data.text=[a,b,author]", "data.target=y"], "or two with a data.target"),
        (["data.text=[a,blank]", "data.target=y"], "the column 'blank' is empty"),
        (["data.target=[y,author]"], "each have two classes"),
    ],
)
def test_columns_that_do_not_fit_are_refused(keys, message, bert, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [row | {"blank": ""} for row in ROWS])
    with pytest.raises(UserError, match=message):
        loaded(bert, path, *keys)

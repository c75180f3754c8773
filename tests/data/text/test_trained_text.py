"""What a run has trained on is recognised under other classes, lengths and tokenizers."""

import numpy as np
import pytest

from anyrank.data.held_out import TrainedSamples
from anyrank.general_util.errors import UserError
from tests import chats
from tests.chats import on_text, write_rows
from tests.data.text.test_text import loaded


@pytest.fixture
def base(tmp_path):
    return lambda kind: chats.save_base(tmp_path / kind, kind)


def texts(count, length, seed=0):
    letters = np.random.default_rng(seed).choice(list("abcdefgh"), (count, length))
    return ["".join(row) for row in letters]


def start(*keys, earlier=None, **context):
    """The splits and the hashes of a run, which may start from the weights of an `earlier`."""
    trained = TrainedSamples(earlier.trained if earlier else [], refuses=True)
    splits, info = loaded(*keys, trained=trained, **context)
    trained.refuse_leaks()
    return splits, info, trained


def rows_of(samples):
    return set(samples.dataset.row_numbers(samples.indices).tolist())


@pytest.mark.parametrize("change", ["class", "length", "tokenizer"])
def test_val_has_no_labelled_row_that_was_trained_on(base, tmp_path, change):
    rows = [{"text": text, "y": "np"[n % 2]} for n, text in enumerate(texts(200, 24))]
    path = write_rows(tmp_path / "a.jsonl", rows)
    keys = on_text(base("bert"), path, "data.target=y")
    first, info, trained = start(*keys, "data.val_fraction=0.1")
    if change == "class":  # It sorts first, and so renumbers the others.
        write_rows(path, rows + [{"text": text, "y": "m"} for text in texts(20, 24, seed=1)])
        keys += ["init_from=earlier", "init_skip=[classifier.*]"]
    elif change == "length":
        keys.append("data.max_length=12")
    else:
        chats.tokenizer(frame="$A").save_pretrained(tmp_path / "words")
        keys.append(f"data.tokenizer={tmp_path / 'words'}")
    val = rows_of(start(*keys, "data.val_fraction=0.3", earlier=trained, initial=info)[0]["val"])
    assert val >= rows_of(first["val"]) and len(val) == (26 if change == "class" else 20)
    assert not val & rows_of(first["train"])


@pytest.mark.parametrize("length", [16, 200])
def test_val_keeps_its_documents_when_they_are_cut_otherwise(base, tmp_path, length):
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts(100, 100)])
    keys = on_text(base("llama"), path, "data.val_fraction=0.1")
    first, _, trained = start(*keys, "data.max_length=40")
    second = start(*keys, "data.val_fraction=0.3", f"data.max_length={length}", earlier=trained)[0]
    assert rows_of(second["val"]) == rows_of(first["val"])


@pytest.mark.parametrize("length", [8, 30, 64])
@pytest.mark.parametrize("data", ["tokens", "text"])
def test_running_text_is_refused_in_other_pieces(base, tmp_path, data, length):
    path = write_rows(tmp_path / "a.jsonl", [{"text": texts(1, 6400)[0]}])
    if data == "tokens":
        np.save(path := tmp_path / "a.npy", np.random.default_rng(0).integers(8, 20, 6400))
    keys = on_text(base("llama"), path, "data.val_fraction=0.1", "data.max_length=32", data=data)
    first, _, trained = start(*keys)
    assert list(start(*keys, earlier=trained)[0]["val"].indices) == list(first["val"].indices)
    with pytest.raises(UserError, match="init_from were trained on: about 100%"):
        start(*keys, f"data.max_length={length}", earlier=trained)
    start(*keys, f"data.max_length={length}", "data.val_fraction=0", earlier=trained)


def own_samples():
    return [{"input_ids": ids} for ids in np.random.default_rng(1).integers(8, 20, (50, 9))]


def test_text_is_recognised_in_a_mixture_with_a_dataset_of_the_users(base, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts(200, 24)])
    sources = f"+data.train.a.path={path}", f"+data.train.b._target_={__name__}.own_samples"
    keys = on_text(base("llama"), None, *sources, "data.val_fraction=0.1", "trainer.max_steps=1")
    trained = start(*keys)[2]
    start(*keys, earlier=trained)
    with pytest.raises(UserError, match="init_from were trained on"):
        start(*keys, "data.max_length=12", "data.val_fraction=0.3", earlier=trained)


def test_an_evaluation_at_another_length_refuses_the_training_file(base, tmp_path):
    rows = [{"text": text, "y": n % 2} for n, text in enumerate(texts(100, 24))]
    path = write_rows(tmp_path / "a.jsonl", rows[:50])
    other = write_rows(tmp_path / "b.jsonl", rows[50:])
    keys = on_text(base("bert"), path, "data.target=y")
    _, info, trained = start(*keys)
    for held_out, share in ((other, 0), (path, 1)):
        more = f"data.val_path={held_out}", "data.max_length=12"
        found = loaded(*keys, *more, known=info, trained=trained)[1].overlap["val"]
        assert found == {"is_leak": bool(share), "share": share}


@pytest.mark.parametrize("added", [100, 6400])
def test_a_token_file_that_has_grown_is_refused_in_other_pieces(base, tmp_path, added):
    ids, path = np.random.default_rng(0).integers(8, 20, 12800), tmp_path / "a.npy"
    keys = on_text(base("llama"), path, "data.val_fraction=0.1", data="tokens")
    np.save(path, ids[:3200])
    first, _, trained = start(*keys, "data.max_length=32")
    np.save(path, ids[: 3200 + added])
    val = start(*keys, "data.max_length=32", earlier=trained)[0]["val"]
    assert not set(val.indices) & set(first["train"].indices)
    with pytest.raises(UserError, match="init_from were trained on"):
        start(*keys, "data.max_length=64", earlier=trained)
    np.save(path, ids[3200:])
    start(*keys, "data.max_length=64", earlier=trained)


def test_token_files_that_only_begin_alike_do_not_overlap(base, tmp_path):
    ids = np.random.default_rng(0).integers(8, 20, (2, 16000))
    ids[1, :1100] = ids[0, :1100]
    np.save(tmp_path / "a.npy", ids[0])
    np.save(tmp_path / "b.npy", ids[1])
    keys = on_text(base("llama"), tmp_path / "a.npy", "data.max_length=200", data="tokens")
    info = start(*keys, f"data.val_path={tmp_path / 'b.npy'}")[1]
    assert info.overlap["val"] == {"is_leak": False, "share": 5 / 80}


@pytest.mark.parametrize(("before", "after"), [("a", "[a,b]"), ("a", "[b,a]"), ("[a,b]", "a")])
def test_rows_stay_trained_when_a_column_of_text_comes_or_goes(base, tmp_path, before, after):
    rows = [{"a": text, "b": "cab", "y": n % 2} for n, text in enumerate(texts(200, 12))]
    path = write_rows(tmp_path / "a.jsonl", rows[:100])
    keys = on_text(base("bert"), path, "data.target=y")
    trained = start(*keys, f"data.text={before}", "data.val_fraction=0.1")[2]
    keys.append("data.val_fraction=0.3")
    with pytest.raises(UserError, match="init_from were trained on"):
        start(*keys, f"data.text={after}", earlier=trained)
    write_rows(path, rows[100:])
    start(*keys, f"data.text={after}", earlier=trained)

"""Rows become the tokens and the masks that one would write by hand, once."""

import gzip
import json
import multiprocessing
import os
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from anyrank.data.rows import Row
from anyrank.data.text import datasets, encoding
from anyrank.data.text.datasets import TokenBlocks, token_files
from anyrank.data.text.encoding import Encoder, Format, ids_of
from anyrank.data.text.source import SpacedIndices
from anyrank.data.text.tokenizer import tokenizer_checksum
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.schema import DataSettings
from tests import chats
from tests.chats import chat, write_rows

CAUSAL = Format("causal_lm", 64)
ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"


def each(turn, after=ASK, before=""):
    return f"{before}{{% for m in messages %}}{turn}{{% endfor %}}{after}"


def shown(cells, template=chats.TEMPLATE, form=CAUSAL, **options):
    """The row's tokens as text, with the learnt ones in brackets."""
    tokenizer = chats.tokenizer(template, **options)
    (samples,) = Encoder(tokenizer, form).encode([Row("line 7", cells)])
    texts = []
    for tokens in (tokens for sample in samples for tokens in sample.sequences):
        names = tokenizer.convert_ids_to_tokens(ids_of(tokens).tolist())
        marked = (
            f"[{name}]" if token >= 0 else name for name, token in zip(names, tokens, strict=True)
        )
        texts.append("".join(marked).replace("][", ""))
    return " | ".join(texts)


def tokenised(path, form=CAUSAL, tokenizer=None, **options):
    tokenizer = tokenizer or chats.tokenizer()
    encoder, checksum = Encoder(tokenizer, form), tokenizer_checksum(tokenizer)
    data = DataSettings(name="text", root=str(path.parent), **options)
    return datasets.tokenised(path, data, encoder, checksum)


def listed(dataset):
    return [{k: v.tolist() for k, v in dataset[n].items()} for n in range(len(dataset))]


MARKED = "{% if m.role == 'user' %}<user>{{ m.content }}<end>{% else %}<assistant>TURN{% endif %}"
IF_LAST = "{% if loop.last and m.role == 'assistant' %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            chats.TEMPLATE,
            "<s><user>b<end>\n<assistant>[b<end>]\n<user>c<end>\n<assistant>[d<end>]\n",
        ),
        # As Llama 2's: no prompt for the answer, and a space that belongs to it.
        (
            each(
                "{% if m.role == 'user' %}e{{ m.content }}f"
                "{% else %} {{ m.content }}</s>{% endif %}",
                "",
            ),
            "ebf[ b</s>]ecf[ d</s>]",
        ),
        # It ignores add_generation_prompt.
        (
            each("<{{ m.role }}>{{ m.content }}<end>", ""),
            "<user>b<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]",
        ),
        # As Phi-3's: a further token ends the whole chat.
        (
            each(
                "<{{ m.role }}>{{ m.content }}<end>",
                ASK.replace("{% endif", "{% else %}</s>{% endif"),
            ),
            "<user>b<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]</s>",
        ),
        # As Qwen3's: only the last answer has a place for thoughts.
        (
            each("<{{ m.role }}>" + IF_LAST + "hh{% endif %}{{ m.content }}<end>"),
            "<user>b<end><assistant>[b<end>]<user>c<end><assistant>[hhd<end>]",
        ),
        (
            each(MARKED.replace("TURN", "{% generation %}{{ m.content }}<end>{% endgeneration %}")),
            "<user>b<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]",
        ),
        # Its marks leave the end of the turn out.
        (
            each(MARKED.replace("TURN", "{% generation %}{{ m.content }}{% endgeneration %}<end>")),
            "<user>b<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]",
        ),
    ],
)
def test_the_assistants_turns_are_learnt_with_their_ends(template, expected):
    messages = chat("b", "b", "c", "d")
    assert shown({"messages": messages}, template) == expected
    only_last = expected.replace("[", "", 1).replace("]", "", 1)
    weighted = [messages[0], messages[1] | {"weight": 0}, messages[2], messages[3] | {"weight": 1}]
    assert shown({"messages": weighted}, template) == only_last
    assert shown({"prompt": messages[:3], "completion": messages[3:]}, template) == only_last


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (None, "has no chat template"),
        (each("<{{ m.role }}>{{ m.content }}\n"), "no token that ends"),
        (each("<{{ m.role }}><end>"), "leaves out or rewrites"),
        (
            each("<{{ m.role }}>{{ m.content }}<end>", before="{{ 'a' * messages|length }}"),
            "line 7",
        ),
        (each("{% if loop.revindex < 3 %}<{{ m.role }}>{{ m.content }}<end>{% endif %}"), "line 7"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(template, error):
    with pytest.raises(UserError, match=error):
        shown({"messages": chat("a", "b", "c", "d")}, template)


@pytest.mark.parametrize(
    ("cells", "form", "expected"),
    [
        ({"text": "abc"}, CAUSAL, "<s>[abc</s>]"),
        ({"text": "<s>abc</s>"}, CAUSAL, "[<s>abc</s>]"),
        ({"prompt": "b:", "completion": " ab"}, CAUSAL, "<s>b:[ ab</s>]"),
        # Together, the space and the "a" would be one token.
        ({"prompt": "b: ", "completion": "ab"}, CAUSAL, "<s>b: [ab</s>]"),
        ({"q": "b", "a": "c"}, Format("causal_lm", 9, "q", "a"), "<s>b[c</s>]"),
        ({"text": "abcdef"}, Format("causal_lm", 4), "<s>[abc]"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, None, "<s>a[b</s>] | <s>a[c</s>]"),
        (
            {"chosen": chat("a", "b"), "rejected": chat("a", "c")},
            None,
            "<s><user>a<end>\n<assistant>[b<end>]\n | <s><user>a<end>\n<assistant>[c<end>]\n",
        ),
    ],
)
def test_a_completion_is_learnt_without_its_prompt(cells, form, expected):
    assert shown(cells, form=form or Format("preference", 64)) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"text": "abcdef"}, "<s>[abcdef</s>]"),
        ({"text": "abcdefghabcdefg"}, "<s>[abcdefg] | <s>g[habcde] | <s>e[fg</s>]"),
        (
            {"prompt": "abcd", "completion": "efghab"},
            "<s>abcd[efg] | <s>defg[hab] | <s>efghab[</s>]",
        ),
        ({"prompt": "abcdefghab", "completion": "c"}, "<s>efghab[c] | <s>fghabc[</s>]"),
        (
            {"messages": chat("a", "b", "c", "d")},
            "<s><user>a<end>\n<assistant>[b<end>] | <s>\n<user>c<end>\n<assistant>[d] | "
            "<s><user>c<end>\n<assistant>d[<end>]",
        ),
    ],
)
def test_each_token_of_a_long_row_is_learnt_once(cells, expected):
    form = Format("causal_lm", 8, document_length=8, splits_answers=True)
    assert shown(cells, form=form) == expected


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        ({"text": "bc ad a aef" * 40}, Format("causal_lm", 64, document_length=64)),
        ({"text": "bc ad a aef" * 40}, CAUSAL),
        ({"prompt": "b a" * 40 + " ", "completion": "a ac" * 40}, Format("causal_lm", 999)),
        ({"messages": chat("b a" * 30, "c a" * 30, "d", "e")}, Format("causal_lm", 999)),
        ({"prompt": "b a" * 40, "completion": "c a" * 40}, Format("seq2seq", 64)),
    ],
)
def test_a_text_that_is_tokenised_in_parts_has_the_tokens_of_the_whole(monkeypatch, cells, form):
    whole = shown(cells, form=form)
    monkeypatch.setattr(encoding, "_PART_CHARACTERS", 23)
    assert shown(cells, form=form) == whole


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_used_part_of_a_huge_line_is_tokenised(monkeypatch, side):
    monkeypatch.setattr(encoding, "_PART_CHARACTERS", 2000)
    tokenizer, given = chats.tokenizer(frame="<s> $A </s>"), []
    tokenizer.truncation_side = side
    text = "abcdefgh " + "b " * 20_000 + "hgfedcba"
    expected = tokenizer(text, truncation=True, max_length=12)["input_ids"]
    encoder = Encoder(tokenizer, Format("classification", 12))
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, text, **options: given.extend(text) or call(self, text, **options),
    )
    (encoded,) = encoder.encode_inputs([Row("line 1", {"text": text})])
    assert ids_of(encoded.sequences[0]).tolist() == expected and encoded.is_cut
    assert 0 < max(map(len, given)) <= 2000


@pytest.mark.parametrize("call", ["strftime_now('%d %b %Y')", "strftime_now('%d ' ~ '%b %Y')"])
def test_a_template_is_told_the_runs_date(call):
    template = f"{{% if strftime_now is defined %}}{{{{ {call} }}}}{{% endif %}}{chats.TEMPLATE}"
    encoder = Encoder(chats.tokenizer(template), Format("causal_lm", 64, date="2020-02-03"))
    assert encoder.template.prompt(chat("a"), None) == "03 Feb 2020<s><user>a<end>\n<assistant>"


def test_a_cut_keeps_an_encoders_special_tokens():
    cells = {"prompt": "abcdef", "completion": "gh"}
    assert shown(cells, form=Format("seq2seq", 4), frame="$A </s>") == "abc</s>[gh</s>]"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"text": "a"', "is no valid JSON"),
        (b"[1]", "is no JSON object"),
        (b'{"text": "\xe9"}', "is no UTF-8 text"),
        (b'{"text": "\\ud83d"}', "has half of a character"),
        (b'{"txt": "a"}', "has no 'text', but 'txt'"),
        (b'{"prompt": "a"}', "has no 'completion'"),
        (b'{"messages": "a"}', "has no list of messages"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "has the role 'gpt' in message 1"),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "has the weight"),
        (b'{"messages": [{"role": "user"}]}', "has no text as the content"),
        pytest.param(b"[" * 100_000, "is no valid JSON", id="deep"),
    ],
)
def test_a_broken_line_is_named_and_leaves_no_cache(tmp_path, line, error):
    (tmp_path / "rows.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b"\n")
    with pytest.raises(UserError, match=f"line 3 of .*rows.jsonl {error}"):
        tokenised(tmp_path / "rows.jsonl")
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_every_format_gives_the_same_samples(tmp_path):
    rows = chats.chat_rows(5)
    plain = write_rows(tmp_path / "a.jsonl", rows)
    windows = b"\xef\xbb\xbf" + plain.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(windows))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.jsonl.gz", "a.json", "a.parquet"):
        assert listed(tokenised(tmp_path / name)) == list(map(chats.by_hand, rows))
    (tmp_path / "b.txt").write_bytes("ab\r\n\r\nc".encode("utf-16"))
    (tmp_path / "b.csv").write_text("id;text\n1;ab\n2;\n3;c\n")
    expected = [[chats.BOS, *chats.ids(text), chats.EOS] for text in ("ab", "c")]
    for found in (tokenised(tmp_path / "b.txt", encoding="utf-16"), tokenised(tmp_path / "b.csv")):
        assert [sample["input_ids"] for sample in listed(found)] == expected


def test_the_cache_is_renewed_by_a_change_and_by_nothing_else(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    first, times = listed(tokenised(path)), path.stat()
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/*/tokens")}
    assert listed(tokenised(path.rename(tmp_path / "b.jsonl"))) == first
    assert {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/*/tokens")} == written

    write_rows(path, changed := [{"messages": chat("a", "c")}])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert listed(tokenised(path)) == list(map(chats.by_hand, changed))
    other = chats.tokenizer(chats.TEMPLATE.removeprefix("<s>"))
    assert listed(tokenised(path, tokenizer=other))[0]["input_ids"][0] == chats.USER
    for file in tmp_path.glob("cache/*/tokens"):
        file.write_bytes(b"")
    assert listed(tokenised(path)) == list(map(chats.by_hand, changed))


def test_a_file_that_changes_while_it_is_read_leaves_no_cache(tmp_path, monkeypatch):
    path, fill = write_rows(tmp_path / "a.jsonl", chats.chat_rows(3)), datasets._fill
    copy = write_rows(tmp_path / "b.jsonl", chats.chat_rows(3))
    with monkeypatch.context() as patch:
        patch.setattr(
            datasets, "_fill", lambda *a: write_rows(path, chats.chat_rows(5)) and fill(*a)
        )
        with pytest.raises(UserError, match="changed while it was read"):
            tokenised(path)
    assert (len(tokenised(copy)), len(tokenised(path))) == (3, 5)


@pytest.mark.parametrize("size", [0, 40_000])
def test_a_token_file_may_be_touched_but_not_rewritten_while_in_use(tmp_path, size):
    np.arange(40_000, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    blocks = TokenBlocks([path], "uint16", 4)
    os.utime(path, (1, 1))
    assert blocks[9000]["input_ids"].tolist() == list(range(36_000, 36_004))
    np.ones(size, np.uint16).tofile(path)
    with pytest.raises(UserError, match=r"train\.bin has changed while the run was reading"):
        blocks[9000]


def test_processes_that_start_together_tokenise_once(tmp_path, monkeypatch):
    path, fill = write_rows(tmp_path / "a.jsonl", chats.chat_rows()), datasets._fill

    def noted(*arguments):
        (tmp_path / f"filled-{os.getpid()}").touch()
        return fill(*arguments)

    monkeypatch.setattr(datasets, "_fill", noted)
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=tokenised, args=[path], daemon=True) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("filled-*"))) == 1


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_ROWS_AT_ONCE", 50)
    peaks, tokenizer = [], chats.tokenizer()
    for lines in (100, 100, 2000):
        (path := tmp_path / f"{len(peaks)}.txt").write_text(f"{'bcd' * 100}{len(peaks)}\n" * lines)
        tracemalloc.start()
        assert len(tokenised(path, Format("causal_lm", 512), tokenizer)) == lines
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20  # A block of the file is hashed. Its tokens are 2.4 MB.


@pytest.mark.parametrize(("size", "total"), [(1, 2), (7, 100), (333, 1000), (99, 100)])
def test_spaced_parts_share_no_sample_and_lose_none(size, total):
    parts = SpacedIndices(size, total, True), SpacedIndices(total - size, total, False)
    assert sorted(np.concatenate(parts)) == list(range(total))


def test_token_files_are_cut_into_blocks_in_place(tmp_path):
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "0.bin")
    np.save(tmp_path / "1.npy", np.arange(10, 15, dtype=np.uint16))
    header = np.array([20240520, 1, 4] + [0] * 253, np.int32).tobytes()
    (tmp_path / "2.bin").write_bytes(header + np.arange(20, 24, dtype=np.uint16).tobytes())
    blocks = TokenBlocks(token_files(tmp_path), "uint16", 4)
    assert [block["labels"] for block in listed(blocks)] == [
        list(range(start, start + 4)) for start in (0, 4, 10, 20)
    ]
    assert len(TokenBlocks(token_files(tmp_path / "[02].bin"), "uint16", 4)) == 3
    before = blocks.checksum
    np.arange(1, 10, dtype=np.uint16).tofile(tmp_path / "0.bin")
    assert TokenBlocks(token_files(tmp_path), "uint16", 4).checksum != before
    for name, dtype, error in [("0.bin", None, "data.dtype=uint16"), ("0.bin", "int32", "whole")]:
        with pytest.raises(UserError, match=error):
            TokenBlocks([tmp_path / name], dtype, 4)

"""The rows that a file gives, against those that were written into it."""

import csv
import gzip
import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from anyrank.data import rows as reader
from anyrank.data.rows import read_rows
from anyrank.data.tables.labels import classes_of, read_amounts, read_classes
from anyrank.general_util.errors import UserError
from tests.tables import layout


@pytest.fixture
def cells(tmp_path):
    def cells_of(content, name="a.csv", columns=(), **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_rows(tmp_path / name, layout(**options), columns)
        return [list(row.cells.values()) for row in rows]

    return cells_of


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("block", [50, 2**22])
def test_what_pythons_writer_saves_comes_back(cells, monkeypatch, delimiter, block):
    monkeypatch.setattr(reader, "_BLOCK_CHARACTERS", block)
    draws, pieces = random.Random(0), ["a", "é", '"', " ", ",", ";", "\t", "\n", "\r\n"]
    rows = [[str(n), *("".join(draws.choices(pieces, k=5)) for _ in "ab")] for n in range(300)]
    # Lines that are each a whole row are rows in a TSV.
    rows = [row for row in rows if delimiter != "\t" or "".join(row).count("\t") < 2]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["id", "t", "T"], *rows])
    assert cells(text.getvalue(), columns=["t"]) == rows


@pytest.mark.parametrize(
    "content",
    [
        "x,y\r\n1,a\n2,b\r",
        "x,y\n1,a\n   \n,\n\n2,b",
        '\ufeff"x","y"\n1,"a"\n\ufeff"x","y"\n2,"b"\n',
        "Our trial,\n,\nx,y\n1,a\n2,b\n",
        'x, y\n1, "a" \n2, "b"\n',
        "sep=|\nx|y\n1|a\n2|b\n",
    ],
)
def test_a_layout_changes_no_row(cells, content):
    assert cells(content, columns=["y"]) == [["1", "a"], ["2", "b"]]


def test_rows_have_the_numbers_that_pandas_gives_them(tmp_path):
    (path := tmp_path / "a.csv").write_text('x,y\n1,a\n\n  \n,\n2,"b\nc"\nx,y\n3,d\n')
    found = {row.number: row.cells["y"] for row in read_rows(path, layout())}
    assert found == pd.read_csv(path)["y"][[0, 2, 4]].to_dict()


def test_quotes_in_a_tsv_stay_in_their_rows(cells):
    rows = [['"Open', "a"], ["plain", "b"], ['shut"', "c"], ['"Hi" he said', "d"], ['"', "e"]]
    content = "".join("\t".join(row) + "\n" for row in [["text", "label"], *rows])
    assert cells(content, "a.tsv") == rows


def test_one_column_keeps_every_delimiter(cells):
    found = cells('text\na; b\nc; d, e\n"f, g"\ntext\n', columns=["text"])
    assert found == [["a; b"], ["c; d, e"], ["f, g"], ["text"]]


def test_only_a_bare_na_among_quoted_texts_is_missing(cells):
    assert cells('"n","c"\n1,"NA"\n2,NA\n') == [["1", "NA"], ["2", None]]
    assert cells('n,c\n1,NA\n2,"a, b"\n') == [["1", "NA"], ["2", "a, b"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030", "UTF8"])
def test_any_codec_is_read(cells, encoding):
    content = gzip.compress("x,y\n5 €,“é”\n".encode(encoding))
    assert cells(content, "a.csv.gz", encoding=encoding) == [["5 €", "“é”"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y,x\n1,2,3\n", {}, "same name twice: 'x'"),
        ("x,y\n1,2\n3\n4,5\n", {}, "line 3 of .* has 1 cells, and the header has 2"),
        ('x,y\n1,2\n3,"a\n4,b\n', {}, "in line 3 of .* a quote begins"),
        ("x,y\n1,2\n3,€\n".encode("cp1252"), {}, "line 3 of (.|\n)*data.encoding=cp1252"),
        ("x,y\n".encode("utf-16"), {}, "data.encoding=utf-16"),
        ("x,y\n", {"encoding": "base64"}, "'base64' is not a text encoding"),
        (" \n", {}, "has no header"),
        ('[{"a": 1},\n {"a": }]', {"name": "a.json"}, "no valid JSON: .* line 2 column 8"),
        ('[{"a": 1}]\n[{"a": 2}]', {"name": "a.json"}, "no valid JSON: Extra data"),
        ('[{"a": 1}, 2]', {"name": "a.json"}, "row 2 of .* is no JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(cells, content, options, message):
    with pytest.raises(UserError, match=message):
        cells(content, **options)


def test_nested_values_are_the_same_in_every_format(tmp_path):
    calls = [{"day": "2024-01-02", "calls": [{"a": {"tree": "oak"}}, {"a": {"litres": 3}}]}] * 3
    mixed = [*calls, {"day": 4, "calls": "]"}]
    (tmp_path / "a.json").write_text(json.dumps(mixed, indent=1))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, mixed)))
    pyarrow.parquet.write_table(pa.Table.from_pylist(calls), tmp_path / "a.parquet")
    pd.DataFrame(calls, index=[5, 1, 2]).to_parquet(tmp_path / "b.parquet")
    for name, rows in {
        "a.json": mixed,
        "a.jsonl": mixed,
        "a.parquet": calls,
        "b.parquet": calls,
    }.items():
        assert [row.cells for row in read_rows(tmp_path / name, layout())] == rows


@pytest.mark.parametrize(
    ("labels", "classes", "missing"),
    [
        (["10", "2.0", "NA", "", "2"], ["2", "10"], 2),
        (["yes", "Yes", "yes", "No", "no", "no", "N/A"], ["no", "yes"], 1),
        (["a", "A", "none"], ["A", "a", "none"], 0),
        (["NA", "ZA", ""], ["NA", "ZA"], 1),
        (["True", "FALSE", "-"], ["false", "true"], 1),
    ],
)
def test_labels_become_classes(labels, classes, missing):
    column = read_classes(labels)
    assert (classes_of(column), column.is_missing.sum()) == (classes, missing)


def test_labels_become_amounts_or_known_classes():
    assert str(read_amounts("y", ["0.5", "2", "NA"])) == "[0.5, 2.0, nan]"
    assert classes_of(read_classes(["GOOD", "bad"], known=["Bad", "Good"])) == ["Bad", "Good"]
    with pytest.raises(UserError, match="'lots', which is no number"):
        read_amounts("y", ["1", "lots"])


def test_opening_a_json_array_does_not_read_it(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"a": 1}, ')
    rows = read_rows(path, layout())
    with pytest.raises(UserError, match="no valid JSON"):
        rows.require("a")


def test_the_chats_of_a_frame_stay_as_they_were_given(tmp_path):
    calls = [{"city": "Köln"}, {"n": 1, "z": None}, {"n": 1.5, "city": True}]
    rows = [{"messages": [{"arguments": call}], "tools": None} for call in calls]
    rows[0]["tools"] = [{"name": "f"}]
    frame = pd.DataFrame(rows)
    pyarrow.parquet.write_table(reader.arrow_table(frame), tmp_path / "a.parquet")
    for found in (read_rows(tmp_path / "a.parquet", layout()), reader.rows_in_memory(frame, None)):
        assert json.dumps([row.cells for row in found]) == json.dumps(rows)

"""From a file as people save it to the tensors that a model gets."""

import datetime
import gzip
import itertools
import json
import math
import random
import re
import shlex
import statistics
import zoneinfo

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from anyrank.data.tables import columns, encoding, totals
from anyrank.general_util.errors import UserError
from tests.tables import changed, load, save, trial

ROWS = trial()
SUMS = {name: round(sum(row[name] for row in ROWS)) for name in ("income", "cost")}
TOTALS = SUMS | {"country": "Total", "outcome": "better"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("clean") / "trial.csv", ROWS)
    return path, *load(path)


def assert_same(loaded, clean):
    (splits, info), (_, expected, expected_info) = loaded, clean
    assert info.fingerprint == expected_info.fingerprint
    for name, samples in expected.items():
        assert torch.equal(splits[name].inputs, samples.inputs)
        assert torch.equal(splits[name].targets, samples.targets)


def edited(change, encoding="utf-8"):
    def write(path):
        path.write_bytes(change(save(path, ROWS).read_text("utf-8")).encode(encoding))

    return write


def written(column, change, **dialect):
    return lambda path: save(path, changed(ROWS, column, change), **dialect)


def with_cell(column, text):
    """In the last row, far below those that are looked at first."""
    return written(column, lambda n, row: text if n == len(ROWS) - 1 else row[column])


def dated(form):
    return written("enrolled", lambda _, row: row["enrolled"].strftime(form))


def in_zone(name):
    def local(_, row):
        midnight = datetime.datetime.combine(row["enrolled"], datetime.time(), datetime.UTC)
        return f"{midnight.astimezone(zoneinfo.ZoneInfo(name)):%Y-%m-%d %H:%M:%S} {name}"

    return written("enrolled", local)


def with_decimal_commas(path):
    rows = changed(ROWS, "income", lambda _, row: f"{row['income']:_}".replace(".", ","))
    rows = changed(rows, "income", lambda _, row: row["income"].replace("_", "."))
    save(path, changed(rows, "cost", lambda _, r: str(r["cost"]).replace(".", ",")), delimiter=";")


HARMLESS = {
    "commas after the rows": edited(lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1)),
    "mark and CRLF": edited(lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
    "semicolons": lambda path: save(path, ROWS, delimiter=";"),
    "tabs": lambda path: save(path, ROWS, delimiter="\t"),
    "empty rows": edited(lambda text: text.replace("\n", "\n\n,,,,,,\n", 3) + ",,,,,,\n"),
    "title": edited(lambda text: f"Our trial\n\n{text}"),
    "header": edited(lambda text: text.replace("outcome", " Out Come ").replace("age", "AGE")),
    "empty column": edited(lambda text: text.replace("\n", ",\n")),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%Y 00:00"),
    "month's name": dated("%b %d, %Y"),
    "time zone": dated("%Y-%m-%dT02:00:00+02:00"),
    "NA among numbers": written("age", lambda _, row: row["age"] or "NA"),
    "text ids": written("name", lambda number, _: f"patient {number}"),
    "unnamed index": written("", lambda number, _: number),
    "shuffled ids": written("PatientId", lambda number, _: number * 7919 % 10007),
    "row numbers": written("case", lambda number, _: number + 1),
    "two spellings": written(
        "outcome", lambda n, r: r["outcome"] if n % 3 else r["outcome"].title()
    ),
    "header again": edited(lambda text: text + text.partition("\n")[0]),
    "mixed line endings": edited(lambda text: text.replace("\n", "\r\n", 9)),
    "totals": lambda path: save(path, [*ROWS, TOTALS]),
    "totals among dates": lambda path: save(path, [*ROWS, SUMS | {"enrolled": "Total"}]),
    "totals among ids": lambda path: save(
        path, [*changed(ROWS, "id", lambda n, _: n), SUMS | {"id": "Total"}]
    ),
    "CET": in_zone("CET"),
    "a city's time": in_zone("America/New_York"),
    "twelve hours": dated("%d %b %Y 12:00 AM"),
    "padded cells": written("country", lambda n, row: " " * (n % 2) + row["country"]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_file_as_people_save_it_gives_the_clean_files_tensors(name, clean, tmp_path):
    HARMLESS[name](tmp_path / "t.csv")
    assert_same(load(tmp_path / "t.csv"), clean)


@pytest.mark.parametrize(("ends", "last"), [([30, 31, 90], []), ([60], [TOTALS])])
def test_subtotals_are_no_samples(ends, last, clean, tmp_path):
    rows = []
    for start, end in itertools.pairwise([0, *ends, None]):
        sums = {name: round(sum(row[name] for row in ROWS[start:end]), 2) for name in SUMS}
        rows += [*ROWS[start:end], sums | {"outcome": "better"}]
    splits = load(save(tmp_path / "t.csv", rows + last))[0]
    for name, samples in clean[1].items():
        assert torch.equal(splits[name].inputs, samples.inputs)


def test_small_counts_are_no_subtotals():
    draws = np.random.default_rng(0)
    for count in (12, 30, 200):
        for values in (*draws.integers(0, 2, (50, count)), *draws.poisson(2, (50, count))):
            assert not totals._subtotals(values.astype(float))


FIXABLE = {
    "data.decimal=comma": with_decimal_commas,
    "data.decimal=point": written("income", lambda _, row: f"{row['income']:,}"),
    "data.missing=[unknown]": written("age", lambda _, row: row["age"] or "unknown"),
    'data.missing=["inf"]': written("age", lambda _, row: row["age"] or "inf"),
    "data.encoding=cp1252": edited(str, "cp1252"),
    "data.encoding=utf-16": edited(str, "utf-16"),
    'data.date_format="%d/%m/%y"': dated("%d/%m/%y"),
    "data.drop=[copy]": written("copy", lambda _, row: row["outcome"]),
}


@pytest.mark.parametrize("fix", FIXABLE)
def test_a_refusal_names_the_key_that_gives_the_clean_files_tensors(fix, clean, tmp_path):
    FIXABLE[fix](tmp_path / "t.csv")
    with pytest.raises(UserError, match=re.escape(fix)):
        load(tmp_path / "t.csv")
    assert_same(load(tmp_path / "t.csv", fix), clean)


def test_keys_say_what_cannot_be_seen_in_the_file(clean, tmp_path):
    path = tmp_path / "t.csv"
    edited(lambda text: f"Our trial,,,,,,\n,,,,,,\n{text}")(path)
    assert_same(load(path), clean)
    assert_same(load(path, "data.skip_rows=2"), clean)
    rows = changed(ROWS, "enrolled", lambda _, row: row["enrolled"].strftime("%Y%m%d"))
    save(path, changed(rows, "age", lambda _, row: row["age"] or -999), delimiter=":")
    keys = "data.date_format='%Y%m%d'", "data.missing=-999", "data.delimiter=':'"
    assert_same(load(path, *keys), clean)


def test_the_other_formats_give_the_same_from_any_folder(clean, tmp_path):
    folder = tmp_path / "fold=0 [a]*"
    folder.mkdir()
    lines = (json.dumps({k: v for k, v in r.items() if v != ""}, default=str) for r in ROWS)
    (folder / "t.jsonl").write_text("\n".join(lines))
    (folder / "t.csv.gz").write_bytes(gzip.compress(clean[0].read_bytes()))
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(clean[0]), folder / "t.parquet")
    for name in ("t.csv.gz", "t.parquet"):
        assert_same(load(folder / name), clean)
    assert load(folder / "t.jsonl")[1].table["inputs"] == clean[2].table["inputs"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (with_cell("income", "lots"), "row 120 of the column 'income' is 'lots'"),
        (with_cell("income", "inf"), "row 120 of the column 'income' is 'inf'"),
        (written("income", lambda n, _: n or "1" * 10**6 + "x"), "row 1 of the column 'income'"),
        (with_cell("enrolled", "2021-02-30"), "row 120 of the column 'enrolled'"),
        (dated("%Y-%m-%d 10:00 Nowhere"), "row 1 of the column 'enrolled'"),
        (written("income", lambda n, row: "Total" if n == 9 else row["income"]), "row 10 of"),
        (written("income", lambda n, _: f"{300 + 20 * n:_}".replace("_", ".")), "data.decimal"),
        (written("income", lambda _, row: f"EUR {row['income']}"), "without units"),
        (written("income", lambda _, row: f"${row['income']}"), "without units"),
        (written("enrolled", lambda n, _: f"{n % 12 + 1}/3/2020"), "day or the month first"),
        (written("outcome", lambda *_: "same"), "nothing to learn"),
        (written("outcome", lambda *_: ""), "no row of .* has a target"),
        (written("outcome", lambda n, _: n % 5), "task=classification for classes"),
        (edited(lambda text: text.replace("\n", "\n1,2\n", 9)), "line 2 of"),
        (edited(lambda text: text.replace("outcome", "outcomes")), "Did you mean outcomes"),
        (edited(lambda text: text.partition("\n")[0]), "no rows below its header"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("a," * 200_000), "over 10,000 columns"),
        (lambda path: path.mkdir(), "is no file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, message, tmp_path):
    write(tmp_path / "t.csv")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (columns, "MAX_ROWS", "over 4 rows"),
        (encoding, "MAX_CATEGORIES", "The column 'city' has the most"),
        (columns, "MAX_TEXTS", "'name' has over 4 different texts"),
    ],
)
def test_a_table_past_a_limit_is_refused(module, limit, message, monkeypatch, tmp_path):
    monkeypatch.setattr(module, limit, 4)
    written("name", lambda number, _: "abcde"[number % 5] * (limit == "MAX_TEXTS"))(
        tmp_path / "t.csv"
    )
    with pytest.raises(UserError, match=message):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["t.csv", "t.json"])
def test_a_huge_file_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(33 * 2**30)  # A hole, which takes no room.
    with pytest.raises(UserError, match="over 32 GiB"):
        load(tmp_path / name)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y"])
def test_one_late_date_shows_whether_the_day_comes_first(form, tmp_path):
    days = [datetime.date(2020, 1 + n % 12, 1 + n % 11) for n in range(len(ROWS))]
    days[100] = datetime.date(2020, 1, 31)
    written("enrolled", lambda n, _: days[n])(tmp_path / "iso.csv")
    written("enrolled", lambda n, _: days[n].strftime(form))(tmp_path / "t.csv")
    assert_same(load(tmp_path / "t.csv"), (None, *load(tmp_path / "iso.csv")))


def test_the_advice_for_an_odd_name_can_be_pasted(clean, tmp_path):
    written("""it's "${x}"; y\\""", lambda _, row: row["outcome"])(tmp_path / "t.csv")
    with pytest.raises(UserError) as refusal:
        load(tmp_path / "t.csv")
    assert_same(
        load(tmp_path / "t.csv", *shlex.split(str(refusal.value).split("\nAdd ")[1])), clean
    )


def test_everything_is_fitted_on_the_training_rows_alone(clean, tmp_path):
    _, splits, info = clean
    training, val = (splits[name].indices.tolist() for name in ("train", "val"))
    ages = [ROWS[n]["age"] for n in training if ROWS[n]["age"] != ""]
    mean, std = statistics.mean(ages), statistics.pstdev(ages)
    for samples in splits.values():
        held = [ROWS[n] for n in samples.indices]
        expected = [[0, 1] if r["age"] == "" else [(r["age"] - mean) / std, 0] for r in held]
        torch.testing.assert_close(samples.inputs[:, :2], torch.tensor(expected))
        countries = [["DE", "FR", "NA"].index(row["country"]) + 1 for row in held]
        assert samples.inputs[:, -2].tolist() == countries
        assert [info.classes[n] for n in samples.targets] == [row["outcome"] for row in held]
    rows = [r | {"age": 999, "country": "XX"} if n in val else r for n, r in enumerate(ROWS)]
    other, other_info = load(save(tmp_path / "t.csv", rows))
    assert other_info.table["inputs"] == info.table["inputs"]
    assert other["val"].inputs[:, -2].tolist() == [0] * 12


def test_codes_stay_categories_unless_a_key_says_otherwise(tmp_path):
    written("zip", lambda number, _: ["01234", "98765"][number % 2])(tmp_path / "t.csv")

    def kinds(*overrides):
        inputs = load(tmp_path / "t.csv", *overrides)[1].table["inputs"]
        return [
            feature["kind"]
            for name in ("age", "zip")
            for feature in inputs
            if feature["name"] == name
        ]

    assert kinds() == ["numbers", "categories"]
    assert kinds("data.numeric=zip", "data.categorical=age") == ["categories", "numbers"]


@pytest.mark.parametrize(
    ("target", "overrides", "task", "classes", "count"),
    [
        (lambda n: n % 2, [], "classification", ["0", "1"], 120),
        (lambda n: ["1.0", "0.0", "NA"][n % 3], ["task=binary"], "binary", ["0", "1"], 80),
        (lambda n: n % 3 * 5, ["task=classification"], "classification", ["0", "5", "10"], 120),
        (lambda n: n % 5, ["task=regression"], "regression", None, 120),
        (lambda n: n * n if n % 4 else "", [], "regression", None, 90),
        (lambda n: ["NA", "ZA", ""][n % 3], [], "classification", ["NA", "ZA"], 80),
    ],
)
def test_the_task_follows_the_target(target, overrides, task, classes, count, tmp_path):
    written("outcome", lambda number, _: target(number))(tmp_path / "t.csv")
    info = load(tmp_path / "t.csv", *overrides)[1]
    assert (info.table["task"], info.classes, sum(info.sizes.values())) == (task, classes, count)
    assert (f"Rows without a target are left out: {120 - count} of 120." in info.notes) == (
        count < 120
    )


def test_folds_hold_each_row_out_once_and_keep_groups_together(tmp_path):
    path = save(tmp_path / "t.csv", changed(ROWS, "patient", lambda number, _: number // 7))
    held_out = []
    for fold in range(3):
        splits, info = load(path, "data.group=patient", "data.folds=3", f"data.fold={fold}")
        assert not set(splits["train"].indices // 7) & set(splits["val"].indices // 7)
        held_out += splits["val"].indices.tolist()
    assert sorted(held_out) == list(range(120))
    assert "patient" not in [feature["name"] for feature in info.table["inputs"]]
    test = save(tmp_path / "test.csv", changed(trial(9, 1), "patient", lambda n, _: 17 + n))
    info = load(path, "data.group=patient", f"data.test_path={test}", "data.val_fraction=0")[1]
    assert info.overlap["test"] == {"is_leak": True, "share": round(1 / 9, 4)}


def input_names(path, *overrides):
    return [feature["name"] for feature in load(path, *overrides)[1].table["inputs"]]


def test_a_count_that_gives_the_class_away_is_asked_about_unless_it_is_a_time(tmp_path):
    rows, path = sorted(ROWS, key=lambda row: row["outcome"]), tmp_path / "t.csv"
    save(path, changed(rows, "case", lambda number, _: 500 + number))
    with pytest.raises(UserError, match="'case' looks like a row number"):
        load(path)
    assert "case" in input_names(path, "data.numeric=case")
    assert "year" in input_names(save(path, changed(rows, "year", lambda n, _: 1900 + n)))
    assert "shop_id" in input_names(save(path, changed(rows, "shop_id", lambda n, _: n % 4)))


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("target", "other"), [("outcome", "cost"), ("cost", "outcome")])
def test_ids_given_in_the_targets_order_are_refused_in_any_order(target, other, shuffles, tmp_path):
    draws, keys = random.Random(0), (f"data.target={target}", f"data.drop={other}")
    ids = sorted(draws.sample(range(10**5), len(ROWS)))
    rows = changed(sorted(ROWS, key=lambda row: row[target]), "invoice_no", lambda n, _: ids[n])
    rows[7]["invoice_no"] = ""
    rows = draws.sample(rows, len(rows)) if shuffles else rows
    with pytest.raises(UserError, match="'invoice_no' looks like a row number or an id"):
        load(save(tmp_path / "t.csv", rows), *keys)
    draws.shuffle(ids)
    rows = changed(rows, "invoice_no", lambda n, _: ids[n])
    assert "invoice_no" in input_names(save(tmp_path / "t.csv", rows), *keys)


@pytest.mark.parametrize("curve", [math.sin, math.exp, lambda x: x + math.sin(1e4 * x) / 5])
def test_a_measurement_in_even_steps_is_an_input(curve, tmp_path):
    rows = [{"heat": t, "x": t * 7 % 11, "outcome": curve(t / 20)} for t in range(20, 120)]
    assert input_names(save(tmp_path / "t.csv", rows)) == ["heat", "x"]


def test_truth_values_may_be_written_as_numbers_in_another_file(tmp_path):
    rows = changed(trial(150), "rich", lambda _, row: row["income"] > 5000)
    test = save(tmp_path / "test.csv", changed(rows[120:], "rich", lambda _, r: int(r["rich"])))
    splits, _ = load(save(tmp_path / "t.csv", rows[:120]), f"data.test_path={test}")
    assert splits["test"].inputs[:, -1].tolist() == [1 + row["rich"] for row in rows[120:]]


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (lambda n: f"{1 + n / 7:.3f}", "numbers"),
        (lambda n: f"{1 + n / 7:.3f}" if n % 2 else 0, "numbers"),
        (lambda n: f"shop {n % 30}", "categories"),
        (lambda n: f"E{n % 30}.9", "categories"),
    ],
)
def test_what_only_resembles_thousands_or_units_is_read(cell, kind, tmp_path):
    written("x", lambda number, _: cell(number))(tmp_path / "t.csv")
    inputs = load(tmp_path / "t.csv")[1].table["inputs"]
    assert [feature["kind"] for feature in inputs if feature["name"] == "x"] == [kind]


def test_a_bare_na_from_r_is_missing_and_a_quoted_one_is_namibia(clean, tmp_path):
    def cell(value):
        return "NA" if value == "" else f'"{value}"' if isinstance(value, str) else str(value)

    lines = [",".join(map(cell, row)) for row in [ROWS[0], *(row.values() for row in ROWS)]]
    (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    assert_same(load(tmp_path / "t.csv"), clean)


@pytest.mark.parametrize(
    ("column", "steps"),
    [
        ("enrolled", [pyarrow.timestamp("ns"), pyarrow.timestamp("ns", "Asia/Tokyo")]),
        ("enrolled", [pyarrow.timestamp("ns")]),
        ("income", ["string", pyarrow.decimal128(9, 2)]),
        ("age", ["large_string"]),
        ("age", ["float32"]),
        ("city", ["string_view"]),
        ("city", [pyarrow.dictionary(pyarrow.int32(), pyarrow.string())]),
    ],
)
def test_any_type_of_a_parquet_column_gives_the_same(column, steps, clean, tmp_path):
    table = pyarrow.csv.read_csv(clean[0])
    cells = table[column]
    for kind in steps:
        cells = cells.cast(kind)
    table = table.set_column(table.column_names.index(column), column, cells)
    table = table.append_column("__index_level_0__", [[n * 37 % 1000 for n in range(120)]])
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert_same(load(tmp_path / "t.parquet"), clean)

"""A table in a workbook or in memory reads as it does in a file of text."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

from anyrank.data.rows import arrow_table, read_rows, rows_in_memory
from anyrank.data.tables.encoding import Encoding
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.schema import DataSettings
from tests.data.tables.test_reading_tables import assert_same
from tests.tables import changed, load, save, trial

NOON = datetime.datetime(2020, 1, 1, 12)
ROWS = changed(trial(), "rich", lambda _, row: row["income"] > 5000)
ROWS = changed(ROWS, "seen", lambda n, _: NOON + datetime.timedelta(hours=6 * n))
DATA = DataSettings(name="table")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("clean") / "t.csv", ROWS)
    return path, *load(path)


def workbook(path, cells=None, above=(), **others):
    book = openpyxl.Workbook()
    for row in [*above, list(ROWS[0]), *(row.values() for row in ROWS)]:
        book.active.append([None if cell == "" else cell for cell in row])
    for place, value in (cells or {}).items():
        book.active[place] = value
    for name, state in others.items():
        book.create_sheet(name).append(["note"] * (name != "empty"))
        book[name].sheet_state = state
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ({}, []),
        ({"above": [[], ["Our trial", 2024], []]}, []),
        ({"above": [[], ["outcome", *range(8)]]}, ["data.skip_rows=2"]),
        ({"cells": {"A5": "#N/A", "B2": str(ROWS[0]["income"])}}, []),
        ({"cells": {"B2": str(ROWS[0]["income"]).replace(".", ",")}}, ["data.decimal=comma"]),
        ({"empty": "visible", "lists": "hidden"}, []),
        ({"notes": "visible"}, ["data.sheet=sheet"]),
    ],
)
def test_a_workbook_gives_the_tensors_of_the_csv_file(layout, keys, clean, tmp_path):
    assert_same(load(workbook(tmp_path / "t.xlsx", **layout), *keys), clean)


@pytest.mark.parametrize(
    ("layout", "keys", "message"),
    [
        ({"notes": "visible"}, [], "2 visible sheets with data.\nName one .*'Sheet', 'notes'"),
        ({}, ["data.sheet=2024"], "no sheet '2024'"),
        ({"cells": {"B9": "#DIV/0!"}}, [], "row 8 of the column 'income' is '#DIV/0!'"),
        ({"cells": {"B9": "=B8*2"}}, [], "B9 has a formula but not its value"),
        ({"cells": {"XFD1000000": "x"}}, [], "over 50,000,000 cells"),
    ],
)
def test_a_workbook_that_would_be_misread_is_refused(layout, keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(workbook(tmp_path / "t.xlsx", **layout), *keys)


def test_another_workbooks_only_sheet_is_read_whatever_the_run_has_named(tmp_path):
    options = DataSettings(name="table", path=str(tmp_path / "trained.xlsx"), sheet="2024")
    assert read_rows(workbook(tmp_path / "t.xlsx"), options).names == list(ROWS[0])
    with pytest.raises(UserError, match="no sheet '2024'"):
        read_rows(workbook(tmp_path / "t.xlsx", notes="visible"), options)


def test_a_damaged_workbook_is_refused(tmp_path):
    path = workbook(tmp_path / "t.xlsx")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="a whole workbook"):
        load(path)


def test_text_gets_a_workbooks_cells_as_a_csv_file_has_them(tmp_path):
    first = next(iter(read_rows(workbook(tmp_path / "t.xlsx"), DATA))).cells
    assert {name: str(cell).lower() for name, cell in first.items()} == {
        name: str(None if cell == "" else cell).lower() for name, cell in ROWS[0].items()
    }


def inputs_of(rows, clean):
    encoding = Encoding.of(clean[2].table)
    frame = encoding.read(rows.with_all_names(), with_targets=False)
    return encoding.inputs_of(frame, frame.rows)


@pytest.mark.parametrize("count", [1, 30, 120])
def test_rows_in_memory_give_the_inputs_of_the_file(count, clean, tmp_path):
    expected = inputs_of(read_rows(clean[0], DATA), clean)[:count]
    frame = pd.read_csv(clean[0], keep_default_na=False, na_values=[""], parse_dates=["seen"])
    frame = frame[:count].assign(unused=[{"a": object()}] * count)
    typed = frame.convert_dtypes().astype({"country": "category"}).set_index("income")
    mixed = frame.assign(cost=[str(x) if n % 2 else x for n, x in enumerate(frame["cost"])])
    plain = [frame.to_dict("records"), ROWS[:count]]
    for data in (frame, typed, mixed, *plain):
        np.testing.assert_array_equal(inputs_of(rows_in_memory(data, DATA), clean), expected)
    for data in (frame, typed, mixed):
        pyarrow.parquet.write_table(arrow_table(data.drop(columns="unused")), tmp_path / "t.pq")
        found = inputs_of(read_rows(tmp_path / "t.pq", DATA), clean)
        np.testing.assert_array_equal(found, expected)


def test_every_row_in_memory_is_read_or_named(clean):
    assert len(inputs_of(rows_in_memory([ROWS[0], {}, ROWS[1]], DATA), clean)) == 3
    for cell in ("lots", float("inf")):
        with pytest.raises(UserError, match=f"row 2 of the column 'income' is '{cell}'"):
            inputs_of(rows_in_memory([ROWS[0], ROWS[1] | {"income": cell}], DATA), clean)


def saved_by_anyrank(frame, path):
    pyarrow.parquet.write_table(arrow_table(frame), path)


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, saved_by_anyrank])
def test_categories_of_pandas_stay_so_and_durations_are_seconds(write, tmp_path):
    seconds, path = np.arange(120) * 37 % 50, tmp_path / "t.parquet"
    frame = pd.DataFrame({"wait": seconds.astype("m8[s]"), "ward": [10, 20, 30] * 40})
    frame = frame.assign(outcome=np.arange(120) % 5)
    write(frame.astype({"ward": "category", "outcome": "category"}), path)
    splits, info = load(path)
    wait, ward = info.table["inputs"]
    assert wait["mean"] == pytest.approx(seconds[splits["train"].indices].mean())
    assert (ward["categories"], info.classes) == (["10", "20", "30"], list("01234"))
    run = (path, splits, info)
    finer = frame.astype({"wait": "m8[ns]"})
    in_numpy = [{"wait": wait, "ward": 10} for wait in finer["wait"].to_numpy()]
    expected = inputs_of(read_rows(path, DATA), run)
    for data in (finer, finer.to_dict("records"), frame.assign(wait=seconds), in_numpy):
        assert inputs_of(rows_in_memory(data, DATA), run)[:, 0].tolist() == expected[:, 0].tolist()
    info.table["inputs"][0]["date_format"] = None
    with pytest.raises(UserError, match="'wait' holds durations"):
        inputs_of(rows_in_memory(finer, DATA), run)


def test_a_few_rows_in_memory_get_the_answers_of_many(train):
    frame = pd.DataFrame(
        {"x": np.arange(99) / 7, "kind": ["a", " b", None] * 33, "y": [0.5, 2, 3] * 33}
    )
    frame.loc[1, "x"] = np.nan
    run = train("data.target=y", "model=mlp", "trainer.max_epochs=1", data=frame)
    expected = run.predict(frame)["y"][:4].tolist()
    assert run.predict(frame[:4])["y"].tolist() == pytest.approx(expected, rel=1e-5)
    answers = run.predict(frame[:4].to_dict("records"))
    assert [row["y"] for row in answers] == pytest.approx(expected, rel=1e-5)


def fitted_on(frame, tmp_path, *keys):
    frame.assign(outcome=["a", "b"] * (len(frame) // 2)).to_parquet(path := tmp_path / "t.parquet")
    return path, *load(path, *keys)


@pytest.mark.parametrize("is_widened", [False, True])
def test_a_category_in_float32_is_the_same_in_float64(is_widened, tmp_path):
    narrow = pd.DataFrame({"dose": np.float32([0.1, 0.2, 12.3, 1] * 30)})
    wide = narrow.astype("float64")
    run = fitted_on(wide if is_widened else narrow, tmp_path, "data.categorical=dose")
    narrow[:4].to_json(tmp_path / "t.json", orient="records")
    given = [rows_in_memory(x, DATA) for x in (narrow[:4], wide[:4], narrow[:4].to_dict("records"))]
    for rows in (*given, read_rows(tmp_path / "t.json", DATA)):
        assert inputs_of(rows, run)[:, 0].tolist() == [1, 2, 4, 3]
    others = [{"dose": dose} for dose in ("0.10", "12.3000002")]
    assert inputs_of(rows_in_memory(others, DATA), run)[:, 0].tolist() == [0, 0]


def test_durations_are_read_as_pandas_writes_them(tmp_path):
    seconds = pd.Series([509_760, 1.5, -60, None, 86_400, 0] * 20)
    frame = pd.DataFrame({"wait": pd.to_timedelta(seconds, unit="s"), "x": np.arange(120) % 7})
    run = fitted_on(frame, tmp_path)
    frame.to_csv(tmp_path / "a.csv")
    frame.assign(wait=seconds).to_csv(tmp_path / "b.csv")
    frame.to_json(tmp_path / "a.json", orient="records", date_format="iso")
    expected = inputs_of(read_rows(run[0], DATA), run)
    for name in ("a.csv", "b.csv", "a.json"):
        np.testing.assert_array_equal(inputs_of(read_rows(tmp_path / name, DATA), run), expected)
    frame.assign(wait=1000 * seconds).to_json(tmp_path / "b.json", orient="records")
    with pytest.raises(UserError, match="seconds or pandas' milliseconds"):
        inputs_of(read_rows(tmp_path / "b.json", DATA), run)

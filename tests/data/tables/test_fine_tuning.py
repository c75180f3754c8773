"""A run that starts from a table's weights reads its columns as those weights know them."""

import pytest

import anyrank
from anyrank.general_util.errors import UserError
from tests.support import run_command
from tests.tables import QUICK, changed, read, save, trial

ROWS, NEW = trial(), trial(30, seed=1)
COST, OUTCOME = ["data.target=cost", "data.drop=outcome"], ["data.target=outcome", "data.drop=cost"]
# In another order and spelling, with other means, and with as many countries but other ones.
LATER = [
    {key.upper(): row[key] for key in reversed(row)}
    | {"INCOME": 3 * row["income"], "COST": 2 * row["cost"]}
    | {"COUNTRY": {"DE": "ZA"}.get(row["country"], row["country"])}
    for row in trial(seed=2)
]


def trained(folder, rows, *overrides):
    path = save(folder.with_suffix(".csv"), rows)
    return anyrank.train([*QUICK, f"data.path={path}", f"run_dir={folder}", *overrides])


def predictions(run):
    source, output = save(run.path.parent / "new.csv", NEW), run.path.with_suffix(".out.csv")
    run_command("predict", run.path, source, "--output", output, "--device=cpu")
    return [list(row.values()) for row in read(output)]


@pytest.mark.parametrize(("target", "part"), [(COST, ""), (OUTCOME, "model.safetensors")])
def test_weights_that_do_not_move_predict_as_before(tmp_path, capsys, target, part):
    first = trained(tmp_path / "first", ROWS, *target)
    start = [f"init_from={first.path / part}", "optimizer.lr=0"]
    assert predictions(trained(tmp_path / "second", LATER, *target, *start)) == predictions(first)
    assert "that training saw once or never ('ZA')" in capsys.readouterr().out


def test_other_columns_and_new_classes_need_init_skip(tmp_path):
    start = [*OUTCOME, f"init_from={trained(tmp_path / 'first', ROWS, *OUTCOME).path}"]
    renamed = [{key.replace("income", "rent"): row[key] for key in row} for row in ROWS]
    with pytest.raises(UserError, match="'rent' as numbers, 'income' as numbers"):
        trained(tmp_path / "a", renamed, *start)
    trained(tmp_path / "b", renamed, *start, "init_skip=['layers.0.*']")
    others = changed(ROWS, "outcome", lambda _, row: row["outcome"].replace("worse", "alike"))
    with pytest.raises(UserError, match="no class 'alike'"):
        trained(tmp_path / "c", others, *start)
    run = trained(tmp_path / "d", others, *start, "init_skip=['layers.6.*']")
    assert run.stored.data["classes"] == ["alike", "better"]


def test_columns_keep_their_kind_where_the_new_file_hides_it(tmp_path):
    first = trained(tmp_path / "first", ROWS, *COST)
    blank = dict.fromkeys(("age", "city", "enrolled"), "")
    later = [row | blank | {"country": number % 3} for number, row in enumerate(ROWS)]
    start = [f"init_from={first.path}", "optimizer.lr=0"]
    assert predictions(trained(tmp_path / "second", later, *COST, *start)) == predictions(first)


def test_rows_stay_trained_on_under_another_target(tmp_path):
    first = trained(tmp_path / "first", ROWS, *OUTCOME, "data.val_fraction=0")
    rows = changed(ROWS, "label", lambda _, row: int(row["outcome"] == "better"))
    keys = ["data.target=label", "data.drop=[cost,outcome]", f"init_from={first.path}"]
    with pytest.raises(UserError, match="init_from"):
        trained(tmp_path / "second", rows, *keys)
    rows = changed(trial(seed=3), "label", lambda number, _: number % 2)
    assert trained(tmp_path / "third", rows, *keys).metrics["val/count"] == 12

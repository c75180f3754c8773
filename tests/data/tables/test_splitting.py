"""Val and the folds by class, group and time, against scikit-learn and against counting."""

import json
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
from sklearn.model_selection import TimeSeriesSplit

from anyrank.data.held_out import Fold, TrainedSamples, held_out_rows
from anyrank.general_util import log
from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.run_folder import Record
from tests.support import run_command
from tests.tables import QUICK, changed, load, save, trial

ROWS = changed(trial(300), "outcome", lambda n, _: "ok" if n % 15 else "fraud")
FOLDS = [("data.folds=5", f"data.fold={fold}") for fold in range(5)]


def parts(path, *overrides, **context):
    splits, _ = load(path, *overrides, **context)
    return [splits[name].indices.tolist() for name in ("train", "val")]


def frauds(places, rows=ROWS):
    return sum(rows[place]["outcome"] == "fraud" for place in places)


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "t.csv", ROWS)


def test_val_and_the_folds_have_the_classes_shares(path):
    (_, val), info = parts(path), load(path)[1]
    assert (len(val), frauds(val)) == (30, 2)
    assert (info.classes, info.class_counts, info.positive) == (["fraud", "ok"], [18, 252], 0)
    assert parts(path, "task=binary")[1] == val
    folds = [parts(path, *keys)[1] for keys in FOLDS]
    assert [(len(fold), frauds(fold)) for fold in folds] == [(60, 4)] * 5
    assert sorted(np.concatenate(folds)) == list(range(300))


def test_groups_and_repeated_rows_stay_together_in_stratified_folds(tmp_path):
    rows = changed(ROWS, "patient", lambda n, _: n // 3)
    rows += changed(rows[:60], "patient", lambda n, _: 1000 + n)
    path, counts = save(tmp_path / "t.csv", rows), []
    for keys in [*FOLDS, ()]:
        train, val = parts(path, "data.group=patient", *keys)
        for column in ("patient", "income"):
            assert not {rows[n][column] for n in train} & {rows[n][column] for n in val}
        counts.append(frauds(val, rows))
    assert sum(counts[:5]) == 24 and max(counts[:5]) - min(counts[:5]) <= 1 and counts[5] in (2, 3)


@pytest.mark.parametrize("groups", [None, np.arange(103)])
def test_classes_that_are_rarer_than_the_folds_are_spread(groups):
    classes = np.repeat([0, 1, 2], [100, 2, 1])
    folds = [classes[held_out_rows(103, Fold(n, 5), groups, None, classes)] for n in range(5)]
    assert [Counter(fold)[0] for fold in folds] == [20] * 5
    assert sorted(map(len, folds)) == [20, 20, 21, 21, 21]
    assert set(classes[~held_out_rows(103, 0.3, groups, None, classes)]) == {0, 1, 2}


def test_a_run_from_before_stratifying_keeps_its_split(path):
    splits, info = load(path, "data.stratify=false", *FOLDS[1])
    old = {k: v for k, v in asdict(info).items() if k not in ("is_stratified", "positive")}
    val = splits["val"].indices.tolist()
    assert val == np.flatnonzero(held_out_rows(300, Fold(1, 5))).tolist()
    assert val != parts(path, *FOLDS[1])[1]
    assert parts(path, *FOLDS[1], stored=Record(data=old))[1] == val
    assert parts(path, *FOLDS[1], initial=info)[1] == val
    assert load(path, *FOLDS[1], known=info)[0]["val"].indices.tolist() == val
    elsewhere = replace(info, sizes={"train": 90, "val": 10})
    assert load(path, *FOLDS[1], initial=elsewhere)[1].is_stratified


def test_folds_by_time_are_scikit_learns(tmp_path):
    rows = changed(ROWS[:203], "day", lambda n, _: n * 37 % 203)
    path, by_time = save(tmp_path / "t.csv", rows), np.argsort([row["day"] for row in rows])
    for keys, expected in zip(FOLDS, TimeSeriesSplit(5).split(by_time), strict=True):
        assert parts(path, "data.time=day", *keys) == [sorted(by_time[one]) for one in expected]
    assert parts(path, "data.time=day", "data.drop=day")[1] == sorted(by_time[-20:])


def test_equal_times_and_groups_never_straddle(tmp_path):
    years = np.repeat(range(2019, 2025), [200, 3, 2, 40, 5, 50]).tolist()
    rows = changed(ROWS, "enrolled", lambda n, _: f"31/01/{years[n]}")
    path = save(tmp_path / "t.csv", changed(rows, "patient", lambda n, _: n // 20))
    for year, keys in [*enumerate(FOLDS, 2020), (2024, ())]:
        train, val = parts(path, "data.time=enrolled", *keys)
        assert train + val == list(range(years.index(year) + years.count(year)))
        assert {years[n] for n in val} == {year}
    expected = [list(range(250)), list(range(260, 300))]
    assert parts(path, "data.time=enrolled", "data.group=patient") == expected


@pytest.mark.parametrize(
    ("names", "keys", "positive"),
    [
        (("No", "Yes"), [], "Yes"),
        ((0, 1), [], "1"),
        (("sick", "fine"), [], "sick"),
        ((0, 1), ["data.positive=0"], "0"),
        ((False, True), ["data.positive=false"], "false"),
        (("sick", "fine"), ["data.positive=FINE"], "fine"),
    ],
)
def test_the_positive_class(names, keys, positive, tmp_path):
    rows = changed(ROWS, "outcome", lambda n, _: names[n % 15 > 0])
    info = load(save(tmp_path / "t.csv", rows), *keys)[1]
    assert info.classes[info.positive] == positive


def test_each_of_several_labels_has_its_positive_as_one(tmp_path):
    path = save(tmp_path / "t.csv", changed(ROWS, "old", lambda n, _: n % 2 == 0))
    splits, info = load(path, "data.target=[outcome,old]")
    expected = [[n % 15 == 0, n % 2 == 0] for n in splits["train"].indices]
    assert splits["train"].targets.tolist() == expected
    assert info.target_means == pytest.approx(np.mean(expected, 0))
    assert splits["val"].targets[:, 0].sum() == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.positive=maybe", "Name 'fraud' or 'ok'"),
        ("data.target=country data.positive=DE", "needs a target of two classes"),
        ("data.target=cost data.stratify=true", "needs classes"),
        ("data.time=enrolled data.stratify=true", "no data.time"),
        ("data.time=country", "needs dates or numbers"),
        ("data.time=age", "row 4 of .* has no 'age'"),
        ("data.time=enrolled data.group=country", "leave data.group out"),
        ("data.time=enrolled data.val_path={path}", "no effect"),
        ("data.sheet=Data", "no effect"),
    ],
)
def test_a_key_that_cannot_have_its_effect_is_refused(keys, message, path):
    with pytest.raises(UserError, match=message):
        load(path, *keys.format(path=path).split())


def test_a_run_keeps_its_positive_class_and_its_val(train, path, tmp_path, capsys):
    given = [*QUICK, f"data.path={path}", "data.target=outcome"]
    run = train(*given)
    assert "'ok' 252 (93.3%), 'fraud' 18 (6.7%). The positive class is 'fraud'" in str(
        capsys.readouterr()
    )
    other = changed(trial(40, 1), "outcome", lambda n, _: "fraud" if n % 8 else "ok")
    scores = []
    for keys in ([], ["data.positive=fraud"], ["data.positive=ok"]):
        run_command("evaluate", run.path, f"data.path={save(tmp_path / 'o.csv', other)}", *keys)
        scores.append(json.loads(capsys.readouterr().out.splitlines()[-1])["test/ap"])
    assert scores[0] == scores[1] != scores[2]
    # Other labels would give another val of the same size.
    save(path, changed(ROWS, "outcome", lambda n, _: "ok" if n % 7 else "fraud"))
    with pytest.raises(UserError, match="would be another part of the training set"):
        train(*given, f"run_dir={run.path}", "trainer.max_epochs=3", "data.allow_changed=true")


def test_val_by_time_must_follow_what_the_starting_weights_were_trained_on(tmp_path):
    path, by_time = save(tmp_path / "t.csv", trial()), "data.time=enrolled"

    def val_after(*keys, refuses=True):
        load(path, *keys, trained=(first := TrainedSamples()))
        trained = TrainedSamples(first.trained, refuses=refuses)
        return set(load(path, by_time, "data.val_fraction=0.3", trained=trained)[0]["val"].indices)

    latest = sorted(range(120), key=lambda n: trial()[n]["enrolled"])[-12:]
    assert val_after(by_time, "data.val_fraction=0.1") == set(latest)
    with pytest.raises(UserError, match=r"by data\.time follow the start of val"):
        val_after("data.val_fraction=0.1")
    assert val_after("data.val_fraction=0.1", refuses=False)


def test_a_scored_file_without_the_groups_says_that_they_are_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", (said := []).append)
    path = save(tmp_path / "t.csv", changed(trial(), "patient", lambda n, _: n // 3))
    info = load(path, "data.group=patient")[1]
    other = save(tmp_path / "other.csv", trial(seed=1))
    load(path, "data.group=patient", f"data.test_path={other}", known=info)
    assert len(said) == 1 and "test split has no column 'patient'" in said[0]

"""No score is given for samples that the weights have trained on, and look-alikes still run."""

import csv
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from everyday import job

import anyrank
from anyrank.data.held_out import TrainedSamples
from anyrank.data.load import load_data
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.runs.run_folder import TRAINED_SAMPLES
from anyrank.trainer.runs.stored_run import open_run
from tests.orders import mixing, on
from tests.support import config_of, extended, run_command, write_image_folder

TABLE = ["data=table", "data.path=rows.csv", "data.target=y", "model=linear"]
QUICK = [*TABLE, "trainer.max_epochs=1", "trainer.plot=false"]
REFUSED = UserError, anyrank.RunError


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(count, seed=0):
    draw = random.Random(seed)
    return [(*(draw.gauss(0, 1) for _ in range(3)), draw.choice("ab")) for _ in range(count)]


def whole_numbers(count, values, columns, seed=0):
    draw = random.Random(seed)
    return [
        (*(draw.randrange(values) for _ in range(columns)), draw.choice("ab")) for _ in range(count)
    ]


def write(rows, path="rows.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([[*(f"x{n}" for n in range(len(rows[0]) - 1)), "y"], *rows])
    return rows


def places(*overrides):
    splits, _ = load_data(check_config(config_of(*overrides)))
    return {name: list(samples.indices) for name, samples in splits.items()}


def val_of(run):
    """The places of a stored run's val rows in their file."""
    run = open_run(run.path)
    trained = TrainedSamples.of_run(run.path)
    splits, _ = load_data(check_config(run.config), stored=run.stored, trained=trained)
    return list(splits["val"].indices)


def evaluated(capsys, run, *overrides):
    """The metrics, or the error."""
    status = run_command("evaluate", run.path, *overrides)
    output = capsys.readouterr()
    return output.err if status else json.loads(output.out.splitlines()[-1])


@pytest.mark.parametrize(
    "rows",
    [noise(100) * 3, noise(200) + noise(40), whole_numbers(100, 100, 6) * 3],
    ids=["all", "a fifth", "whole numbers"],
)
def test_the_copies_of_a_row_stay_on_one_side_of_val_and_of_folds(rows):
    write(rows)
    folds = [places(*TABLE, "data.folds=3", f"data.fold={number}") for number in range(3)]
    for cut in [*folds, fraction := places(*TABLE, "data.val_fraction=0.2")]:
        assert not {rows[n] for n in cut["train"]} & {rows[n] for n in cut["val"]}
    assert sorted(n for cut in folds for n in cut["val"]) == list(range(len(rows)))
    assert len(fraction["val"]) == pytest.approx(len(rows) / 5, abs=2)


def test_the_copies_in_a_dataset_or_a_folder_stay_on_one_side():
    cut = places(*job("repeated_rows", None, "data.val_fraction=0.25"))
    assert not {n % 100 for n in cut["train"]} & {n % 100 for n in cut["val"]}
    root = write_image_folder(Path("images"), [("train", 12)]) / "train"
    for path in list(root.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    splits, _ = load_data(check_config(config_of("data=image_folder", f"data.root={root}")))
    train, val = ({x.numpy().tobytes() for x in splits[n].inputs} for n in ("train", "val"))
    assert val and not train & val


def test_rows_that_recur_by_chance_are_cut_like_any_others(train):
    """Keeping them together would leave whole cells of the table out of training."""
    write(noise(400))
    expected = places(*TABLE, "data.stratify=false")
    write(whole_numbers(400, 3, 2))
    assert places(*TABLE, "data.stratify=false") == expected
    write(whole_numbers(100, 3, 2, seed=1), "val.csv")
    write(whole_numbers(100, 3, 2, seed=2), "test.csv")
    run = train(*QUICK, "data.val_path=val.csv", "data.test_path=test.csv")
    assert run.record["data"]["overlap"]["test"]["share"] == 1


def test_evaluate_refuses_trained_rows_in_any_order_and_precision(train, capsys):
    rows = write([(*row[:3], "", row[3]) for row in noise(200)])  # An empty column is no input.
    run = train(*QUICK)
    write([(*map(np.float32, row[:3]), *row[3:]) for row in rows[::-2]], "old.csv")
    assert "overlaps the training set" in evaluated(capsys, run, "data.path=old.csv")
    allowed = evaluated(capsys, run, "data.path=old.csv", "data.allow_overlap=true")
    assert allowed["test/count"] == 100
    write([(*row[:3], "", row[3]) for row in noise(97, seed=1)] + rows[:3], "new.csv")
    assert evaluated(capsys, run, "data.path=new.csv")["test/count"] == 100
    assert evaluated(capsys, run) == pytest.approx(run.metrics)


def test_what_earlier_runs_have_trained_on_is_never_held_out(train, capsys):
    old = write(noise(200))
    first, seen = train(*QUICK), [old[n] for n in places(*TABLE)["train"]]
    write(seen[:50], "seen.csv")
    rows = write(noise(40, seed=1) + old)
    second = train(*QUICK, f"init_from={first.path}")
    held_out = val_of(second)
    assert len(held_out) == second.metrics["val/count"] > 20
    assert not {rows[n] for n in held_out} & set(seen)
    assert evaluated(capsys, second) == pytest.approx(second.metrics)

    write(noise(100, seed=2))
    third = train(*QUICK, f"init_from={second.path}")
    assert "init_from were trained on" in evaluated(capsys, third, "data.path=seen.csv")
    with pytest.raises(UserError, match="init_from were trained on"):
        train(*QUICK, f"init_from={third.path}/model.safetensors", "data.test_path=seen.csv")


def test_a_group_that_was_trained_on_is_never_held_out(train, capsys):
    def visits(patients, seed, path="rows.csv"):
        rows = zip(2 * patients, noise(2 * len(patients), seed), strict=True)
        return write([(patient, *row) for patient, row in rows], path)

    keys, old = [*QUICK, "data.group=x0", "data.val_fraction=0.25"], visits([*range(80)], 0)
    first = train(*keys)
    unseen = {old[n][0] for n in val_of(first)}
    visits([*range(80, 99), min(set(range(80)) - unseen)], 1, "later.csv")
    visits([*range(80, 99), ""], 1, "others.csv")
    for key in ("data.path", "data.test_path"):
        refusal = evaluated(capsys, first, f"{key}=later.csv")
        assert "5% of its samples or their values of data.group are in both" in refusal
        assert evaluated(capsys, first, f"{key}=others.csv")["test/count"] == 40
    rows = visits([*range(80)], 2)
    second = train(*keys, f"init_from={first.path}", "data.val_fraction=0.6")
    assert {rows[n][0] for n in val_of(second)} == unseen


def test_a_fork_onto_other_data_remembers_its_parents(train, capsys):
    parent = train(*job("points", "points"))
    other = ["+data.train.seed=3", "trainer.max_epochs=2"]
    assert run_command("fork", parent.path, *other, "run_dir=a", "--step=1") == 0
    assert "overlaps the training" in evaluated(capsys, open_run(Path("a")), "data.test.seed=1")


def test_the_test_set_does_not_choose_the_best_step(train):
    write(noise(100))
    write(write(noise(40, seed=1), "val.csv")[::-1], "test.csv")
    with pytest.raises(UserError, match="the test split overlaps val"):
        train(*QUICK, "data.val_path=val.csv", "data.test_path=test.csv")


def test_a_set_that_is_spread_over_a_mixtures_sources_is_refused(train):
    sources = [
        f"+data.train.s{n}={{_target_:feeding.Rows,first:{5000 + n},size:1}}" for n in range(11)
    ]
    with pytest.raises(UserError, match="about 100% of its samples"):
        train(*mixing(*sources, "trainer.max_steps=1"))


@pytest.mark.parametrize("more", ["data.num_workers=0", extended("dist.nproc=2")])
def test_a_stream_is_stopped_before_it_saves_weights_that_have_seen_the_test_set(train, more):
    keys = on("Opaque", "+data.train.first=4900", "+data.train.size=200", "run_dir=run", more)
    assert train(*keys, "trainer.max_steps=6").status == "finished"  # That is 96 samples.
    with pytest.raises(REFUSED, match="the test split overlaps"):
        train(*keys, "trainer.max_steps=9")
    assert open_run(Path("run")).record["checkpoint_step"] == 6


def test_a_held_out_stream_is_tested_beyond_its_first_samples(train):
    stream = ["data.val._target_=feeding.Opaque", "+data.val.size=150"]
    keys = on("Rows", "+data.train.first=100", *stream, "trainer.max_steps=1")
    with pytest.raises(REFUSED, match="the val split overlaps"):
        train(*keys)


def skipping():
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[float(n)] * 5 for n in range(40)]})
    return rows.to_iterable_dataset(4).skip(12)


def test_lanes_skip_what_their_stream_skips():
    pytest.importorskip("datasets")
    keys = ["data=custom", f"data.train._target_={__name__}.skipping", "data.lanes=2"]
    stream = load_data(check_config(config_of(*keys)))[0]["train"].stream
    assert sorted(row["x"][0] for n in range(2) for row in stream.build(n)) == list(range(12, 40))


def test_an_old_run_keeps_the_val_that_it_had(train):
    write(noise(300))
    run, expected = (
        train(*QUICK, "data.stratify=false"),
        places(*TABLE, "data.stratify=false")["val"],
    )
    record, config = run.record | {"format_version": 3}, run.path / "config.yaml"
    config.write_text(re.sub(r" *stratify: false\n", "", config.read_text()))
    del record["data"]["is_stratified"]
    del record["data"]["cuts_by_content"], record["data"]["shortens_at_random"]
    record["data"]["rules"] = 2
    (run.path / "run.json").write_text(json.dumps(record))
    (run.path / TRAINED_SAMPLES).unlink()
    write(noise(100) * 3)
    assert val_of(run) == expected != places(*TABLE)["val"]


def test_after_init_from_val_keeps_its_rows_and_leaves_most_new_ones_to_train_on(train):
    old = write(noise(200))
    first, val = train(*QUICK), {old[n] for n in places(*TABLE)["val"]}
    assert {old[n] for n in val_of(train(*QUICK, f"init_from={first.path}"))} == val
    rows = write(old + (new := noise(10, seed=1)))
    held_out = {rows[n] for n in val_of(train(*QUICK, f"init_from={first.path}"))}
    assert held_out >= val and len(held_out - val) == len(held_out & set(new)) == 1

    write(old)
    whole = train(*QUICK, "data.val_fraction=0")
    write(old + new)
    with pytest.raises(UserError, match=r"data\.val_fraction=0 "):
        train(*QUICK, f"init_from={whole.path}")

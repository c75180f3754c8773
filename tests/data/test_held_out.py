"""Held-out data is held out, and changed data is noticed."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import everyday
import pytest
import torch
from everyday import job
from torch.nn import functional as F

import anyrank
from anyrank.data.held_out import TrainedSamples
from anyrank.data.load import load_data
from anyrank.data.splits import DataInfo
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import PLAIN, assert_has_weights, plain_loop
from tests.support import (
    ROOT,
    USER_CODE,
    assert_identical,
    config_of,
    run_command,
    weights_of,
    write_image_folder,
)

TEXT = "data.collate._target_=everyday.lengths"
VAL = "data.val_fraction=0.25"
FOLDER = ["data=image_folder", "model=linear", "trainer.max_epochs=1", "trainer.plot=false"]


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(*overrides):
    return load_data(check_config(config_of(*overrides)))


def evaluated(capsys, folder, *overrides):
    """The metrics, or the error."""
    status = run_command("evaluate", folder, *overrides)
    output = capsys.readouterr()
    return output.err if status else json.loads(output.out.splitlines()[-1])


@pytest.mark.parametrize(
    "config",
    [
        job("halves", "halves"),
        job("points", "points", "data.test.seed=1"),
        job("points", "points", "+data.train.shared=30 +data.test.shared=30"),
        job("switches", "switches", "data.test.seed=1"),
        job("Augmented", "Augmented", "+data.test.rows_seed=1"),
        job("repeated_rows", None, "data.val._target_=everyday.repeated_rows"),
        job("sentences", "sentences", TEXT, "+data.train.copies=3 data.test.seed=1"),
    ],
    ids=["random_split", "twice", "a quarter", "discrete twice", "augmented", "repeated", "text"],
)
def test_a_large_overlap_is_refused(config):
    load_data(check_config(config_of(*config)), trained=(trained := TrainedSamples(refuses=True)))
    with pytest.raises(UserError, match=r"(?s)overlaps the training set.*data\.allow_overlap"):
        trained.refuse_leaks()


@pytest.mark.parametrize(
    "config",
    [
        job("halves", "halves", "+data.train.is_seeded=true +data.test.is_seeded=true"),
        job("points", "points", "+data.train.shared=5 +data.test.shared=5"),
        job("switches", "switches", VAL),
        job("switches", None, VAL, "+data.train.count=10"),
        job("Augmented", "Augmented", VAL),
        job("Generated", "Generated"),
        job("sentences", "sentences", TEXT, VAL),
    ],
    ids=["seeded split", "a few", "discrete", "more features", "augmented", "generated", "blanks"],
)
def test_samples_that_recur_by_chance_are_no_leak(config):
    overlap = loaded(*config)[1].overlap
    assert overlap and not any(found["is_leak"] for found in overlap.values())


def test_an_allowed_overlap_is_recorded_and_logged(train):
    shared = "+data.train.shared=30 +data.test.shared=30 data.allow_overlap=true"
    run = train(*job("points", "points", shared))
    assert run.record["data"]["overlap"]["test"]["share"] == 30 / 120
    assert "25.00% of the test samples are in the training" in (run.path / "train.log").read_text()


def test_an_overlap_is_estimated_where_the_budget_ends(monkeypatch):
    monkeypatch.setattr("anyrank.data.hash_samples.MAX_READ_SAMPLES", 1000)
    monkeypatch.setattr("anyrank.data.hash_samples.READ_OF_A_LARGER_SPLIT", 1000)
    monkeypatch.setattr("anyrank.data.hash_samples.MAX_COMPARED_ROWS", 1000)
    sizes = (
        "+data.train.size=5000 +data.test.size=1000 +data.train.shared=400 +data.test.shared=400"
    )
    found = loaded(*job("points", "points", sizes, "data.num_classes=3"))[1].overlap["test"]
    assert found["is_leak"] and 0.4 != found["share"] == pytest.approx(0.4, abs=0.12)


def test_images_that_are_in_two_folders_are_refused(train):
    root = write_image_folder(Path("images"))
    assert loaded(*FOLDER, "data.root=images")[1].overlap["test"]["share"] == 0
    shutil.copytree(root / "train/cat", root / "test/cat/copied")
    with pytest.raises(UserError, match="the test split overlaps"):
        train(*FOLDER, "data.root=images")


def test_a_training_set_given_alone_is_trained_whole_and_nothing_is_evaluated(train, capsys):
    config = [*job("points"), *PLAIN]
    run = train(*config)
    model = partial(everyday.linear, 4, 3)
    expected = plain_loop(model, everyday.points(), lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    assert_has_weights(run.path, expected)
    assert run.metrics == {} and all("train/loss" in line for line in run.history())
    assert "on 120 samples. None are held out" in (run.path / "train.log").read_text()
    assert anyrank.load_model(run, "best").weight.equal(weights_of(run.path)["weight"])
    assert "no held-out data" in evaluated(capsys, run.path)
    assert "has trained on" in evaluated(capsys, run.path, VAL)
    other = evaluated(capsys, run.path, "data.test._target_=everyday.measurements")
    assert other["test/count"] == 120
    longer = [*config, "trainer.max_epochs=2"]
    assert_identical(train(*longer, f"run_dir={run.path}").path, train(*longer).path)
    run_command("report", run.path)
    assert "Nothing is ranked" in capsys.readouterr().out


def test_a_folder_of_classes_says_what_it_holds_out_and_can_be_trained_whole(train, capsys):
    write_image_folder(Path("images"))
    run = train(*FOLDER, "data.root=images/train")
    assert "Training on 32 samples, and holding out 4 as val" in capsys.readouterr().out
    assert evaluated(capsys, run.path, "data.num_workers=0") == pytest.approx(run.metrics)
    shutil.copytree("images/train", "moved")
    assert evaluated(capsys, run.path, "data.root=moved") == pytest.approx(run.metrics)
    whole = train(*FOLDER, "data.root=images/train", "data.val_fraction=0")
    assert (whole.record["data"]["sizes"], whole.metrics) == ({"train": 36}, {})
    assert evaluated(capsys, whole.path, "data.root=images/test")["test/count"] == 12
    shutil.copy("images/test/cat/0.png", "images/train/cat/new.png")
    assert "has trained on" in evaluated(capsys, run.path)
    assert "no held-out data" in evaluated(capsys, whole.path)


def test_trained_samples_never_move_into_val(train, capsys):
    x, y = everyday.points().tensors
    torch.save((x[10:], y[10:]), "rows.pt")
    config = job("Stored", "points", VAL)
    run = train(*config)
    assert evaluated(capsys, run.path) == pytest.approx(run.metrics)
    for reordered_or_longer in ((x[10:].flip(0), y[10:].flip(0)), (x, y)):
        torch.save(reordered_or_longer, "rows.pt")
        assert "has trained on" in evaluated(capsys, run.path)
        scores = evaluated(capsys, run.path, "data.val_fraction=0")
        assert scores["test/acc"] == run.metrics["test/acc"]
    assert run_command("predict", run.path, "test", "--output", "rows.csv", "--device=cpu") == 0
    with pytest.raises(UserError, match="has trained on"):
        train(*config, f"run_dir={run.path}", "trainer.max_epochs=2", "data.allow_changed=true")


def test_a_fork_cannot_hold_out_what_its_parent_has_trained_on(train, capsys):
    parent = train(*job("points", "points", VAL, "trainer.max_epochs=2")).path
    assert (
        run_command(
            "fork", parent, "data.val_fraction=0.5", "trainer.max_epochs=9", "run_dir=a", "--step=4"
        )
        == 2
    )
    assert "has trained on" in capsys.readouterr().err
    other = ["data.transform._target_=everyday.jitter", "trainer.max_epochs=3", "run_dir=b"]
    assert run_command("fork", parent, *other, "--step=4") == 0


def test_a_part_of_a_sorted_set_has_every_class_and_is_the_same_for_every_seed():
    config = job("sorted_by_class", "sorted_by_class", "data.train_size=60 data.test_size=30")
    splits, others = loaded(*config)[0], loaded(*config, "seed=1")[0]
    for name, size in (("train", 60), ("test", 30)):
        labels = splits[name].dataset.tensors[1][splits[name].indices]
        assert len(labels) == size and labels.bincount(minlength=3).min() > size / 6
        assert splits[name].indices.tolist() == others[name].indices.tolist()


def test_an_old_run_resumes_and_evaluates_on_its_old_splits(tmp_path, capsys, monkeypatch):
    """The release that made it took the first 200 samples, and then held a tenth of them out."""
    monkeypatch.chdir(USER_CODE)
    stored = ROOT / "tests/fixtures/run-v2-tenth"
    folder = shutil.copytree(stored, tmp_path / "run")
    assert evaluated(capsys, folder) == pytest.approx(open_run(stored).metrics)
    shutil.rmtree(folder / "checkpoints/step-000000006")
    (folder / "model.safetensors").unlink()
    assert run_command("resume", folder) == 0
    torch.testing.assert_close(weights_of(folder), weights_of(stored))
    assert open_run(folder).record["attempts"][-1]["start_step"] == 3
    assert evaluated(capsys, folder) == pytest.approx(open_run(stored).metrics)
    # Its fingerprint still tells other data from its own.
    known = open_run(stored).stored
    settings = check_config(
        config_of(*job("sorted_by_class", None, "data.train_size=200 data.val_fraction=0.1"))
    )
    assert load_data(settings, stored=known)[1].may_equal(DataInfo(**known.data))
    settings.data.train["seed"] = 5
    assert not load_data(settings, stored=known)[1].may_equal(DataInfo(**known.data))


@pytest.mark.parametrize(
    ("config", "changed"),
    [
        (job("Stored"), "label"),
        (job("Stored"), "input"),
        (job("Noisy"), "label"),
        (job("Hidden"), "input"),
        (job("Hidden", None, "+data.train.kind=Noisy"), "label"),
    ],
)
def test_one_changed_sample_is_noticed(config, changed):
    x, y = everyday.points(300).tensors
    torch.save((x, y), "rows.pt")
    settings = check_config(config_of(*config))
    before = load_data(settings)[1]
    assert load_data(settings)[1].may_equal(before)
    x[1, 3] += changed == "input"
    y[1] = (y[1] + (changed == "label")) % 3
    torch.save((x, y), "rows.pt")
    assert not load_data(settings)[1].may_equal(before)


def test_data_with_draws_of_its_own_resumes_until_a_label_changes(train):
    x, y = everyday.points(60).tensors
    torch.save((x, y), "rows.pt")
    config = [*job("Noisy"), f"run_dir={train(*job('Noisy')).path}"]
    assert train(*config, "trainer.max_epochs=2").status == "finished"
    torch.save((x, y.roll(1)), "rows.pt")
    with pytest.raises(UserError, match="the data has changed"):
        train(*config, "trainer.max_epochs=3")


def test_columns_at_hand_are_hashed_beyond_the_budget_for_reading(monkeypatch):
    monkeypatch.setattr("anyrank.data.hash_samples.MAX_READ_BYTES", 8)
    x, y = everyday.points(5000).tensors
    torch.save((x, y), "rows.pt")
    before = loaded(*job("Stored"))[1]
    y[1] = (y[1] + 1) % 3
    torch.save((x, y), "rows.pt")
    assert not loaded(*job("Stored"))[1].may_equal(before)


def test_changed_text_is_noticed():
    texts = [f"line {number}" for number in range(300)]
    Path("lines.json").write_text(json.dumps(texts))
    before = loaded(*job("lines", None, TEXT))[1]
    assert loaded(*job("lines", None, TEXT, "data.num_workers=1"))[1] == before
    Path("lines.json").write_text(json.dumps([texts[0], "lime 1", *texts[2:]]))
    after = loaded(*job("lines", None, TEXT))[1]
    assert after.fingerprint != before.fingerprint and not after.may_equal(before)


def test_a_cache_and_a_move_are_no_change(monkeypatch):
    config = job("Caching", None, "data.collate._target_=everyday.without_paths")
    torch.save(everyday.points(300).tensors, "rows.pt")
    before = loaded(*config)[1]
    Path("elsewhere").mkdir()
    Path("rows.pt").rename("elsewhere/rows.pt")
    monkeypatch.chdir("elsewhere")
    assert loaded(*config)[1].fingerprint == before.fingerprint


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.fold=0", "go together"),
        ("data.folds=3", "go together"),
        ("data.folds=3 data.fold=3", "go together"),
        (f"data.folds=3 data.fold=0 {VAL}", "both say what val is"),
        ("+data.val.size=3", "data.val.size has no effect"),
    ],
)
def test_a_key_about_val_that_would_be_ignored_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        loaded(*job("points", None, keys))


def test_folds_share_a_checksum_that_other_data_changes():
    def uncut(keys):
        return loaded(*job("points", None, "data.folds=3", keys))[1].checksums["all: uncut: spaced"]

    assert uncut("data.fold=0") == uncut("data.fold=1") != uncut("data.fold=0 +data.train.seed=5")


@pytest.mark.parametrize("key", ["train_size=1000000000", "image_size=4096"])
def test_huge_synthetic_data_is_refused(key):
    with pytest.raises(UserError, match="over the limit of 16 GiB"):
        loaded("data=synthetic", f"data.{key}")


def test_a_worker_finds_the_same_of_the_data_and_is_seldom_started(monkeypatch):
    config, forks, fork = job("points", "points", VAL), [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    assert loaded(*config, "data.num_workers=1")[1] == loaded(*config)[1]
    assert 0 < len(forks) <= 9

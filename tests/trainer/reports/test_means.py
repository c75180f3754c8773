"""What goes into a mean: which step, which folds, and never a silent mix of code or origins."""

import statistics
from contextlib import nullcontext

import pytest

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.diff import diff
from anyrank.trainer.reports.report import report, sweep_table


def evaluations(*scores):
    return [
        {"step": 25 * n, "val/acc": val, "test/acc": test}
        for n, (val, test) in enumerate(scores, 1)
    ]


def test_at_best_takes_the_test_score_of_the_best_validation_step(write_run, reported):
    history = evaluations((0.1, 0.99), (0.8, 0.7), (0.8, 0.2), (0.5, 0.4))
    last = {"metrics": {"val/acc": 0.5, "test/acc": 0.4}, "history": history}
    write_run(best_step=50, best_value=0.8, **last)
    # This one's best checkpoint was chosen on the test set.
    write_run({"seed": 1}, optimized_metric="test/acc", best_step=25, best_value=0.99, **last)
    text, [row] = reported(at="best")
    assert (row["val/acc mean"], row["test/acc mean"], row["n"]) == ("0.8", "0.7", "2")
    assert "best validation step" in text and "best at step 50" in row["details"]
    assert reported()[1][0]["test/acc mean"] == "0.4"


def test_at_best_passes_over_scores_that_the_run_has_forgotten(write_run, reported):
    # Its val file was changed after step 25.
    history = evaluations((0.9, 0.1), (0.6, 0.7), (0.5, 0.4))
    metrics = {"val/acc": 0.5, "test/acc": 0.4}
    write_run(best_step=50, best_value=0.6, metrics=metrics, history=history)
    _, [row] = reported(at="best")
    assert (row["val/acc mean"], row["test/acc mean"]) == ("0.6", "0.7")


def test_at_best_never_chooses_a_step_by_the_test_set(write_run, reported):
    history = [{"step": 50, "test/acc": 0.9}, {"step": 100, "test/acc": 0.4}]
    write_run(metrics={"test/acc": 0.4}, optimized_metric="test/acc", best_step=50, history=history)
    text, [row] = reported(at="best")
    assert row["test/acc mean"] == "0.4"
    assert "Scored at the last step, for lack of a validation score: 1 run" in text


def test_over_averages_folds_with_the_keys_that_copy_them(write_run, reported, sweep):
    scores = {0.1: [0.5, 0.6, 0.9], 0.2: [0.1, 0.2, 0.4]}
    for lr, values in scores.items():
        for fold, acc in enumerate(values):
            write_run({"optimizer.lr": lr, "vars.fold": fold, "data.train.fold": fold}, acc=acc)
    assert len(reported()[1]) == 6
    text, rows = reported(over=["vars.fold"])
    for row, values in zip(rows, scores.values(), strict=True):
        assert float(row["val/acc mean"]) == pytest.approx(statistics.mean(values))
        assert float(row["val/acc std"]) == pytest.approx(statistics.stdev(values))
        assert row["remarks"] == ""
    assert "over seeds and vars.fold, data.train.fold" in text and "cover different" not in text

    write_run({"optimizer.lr": 0.3, "vars.fold": 2, "data.train.fold": 2}, acc=0.95)
    text, rows = reported(over=["vars.fold"])
    assert "cover different values of vars.fold" in text
    assert [row["optimizer.lr"] for row in rows] == ["0.1", "0.2", "0.3"]  # One easy fold loses.
    with pytest.raises(UserError, match=r"Did you mean vars\.fold"):
        report([sweep], None, over=["var.fold"])


def test_an_unfinished_run_shows_its_progress_everywhere(write_run, reported, sweep):
    write_run(status="running", step=30, history=[{"step": 40, "train/loss": 1.25}])
    text, [row] = reported()
    for place in (text, row["details"], (sweep / "report.html").read_text()):
        assert "at step 40 of 100, 40%, train/loss 1.25, val/acc 0.5" in place


GIT = {"git_commit": "a" * 40, "git_diff": "uncommitted-1.diff"}


@pytest.mark.parametrize(
    ("first", "second", "edits", "differs"),
    [
        ([{"code_sha256": "a"}], [{"code_sha256": "b"}], "xx", True),
        ([{"code_sha256": "a", **GIT}], [{"code_sha256": "a", "git_commit": "b"}], "xy", False),
        ([{"code_sha256": "a"}], [{"code_sha256": "b"}, {"code_sha256": "a"}], "xx", True),
        ([GIT], [{**GIT, "git_commit": "b" * 40}], "xx", True),
        ([GIT], [GIT], "xy", True),
        ([GIT], [{**GIT, "code_sha256": "a"}], "xx", False),
        ([GIT], [{"git_commit": None}], "xy", False),
        (
            [{"code_sha256": "a"}],
            [{"code_sha256": "b", "start_step": 0}, {"code_sha256": "a", "start_step": 0}],
            "xx",
            False,
        ),
    ],
)
def test_a_mean_over_different_code_says_so(
    write_run, reported, sweep, first, second, edits, differs
):
    runs = write_run(attempts=first), write_run({"seed": 1}, attempts=second)
    for run, edit in zip(runs, edits, strict=True):
        (run / "uncommitted-1.diff").write_text(edit)
    text, [row] = reported()
    assert row["n"] == "2"
    for place in (text, row["remarks"], (sweep / "report.html").read_text()):
        assert ("different code" in place) == differs
    assert ("Code: different" in diff(*runs)) == differs


def test_new_metrics_get_columns_and_a_perplexity_ranks_low_first(write_run, reported):
    for lr, perplexity in [(1, 30.0), (2, 20.0)]:
        metrics = {"val/perplexity": perplexity, "val/ema_perplexity": 9, "val/ema_count": 5}
        metrics |= {"val/loss": 3}
        goal = {"optimized_metric": "val/perplexity", "optimized_mode": None}
        write_run({"optimizer.lr": lr}, metrics=metrics, **goal)
    _, rows = reported()
    assert [row["optimizer.lr"] for row in rows] == ["2", "1"]
    means = [name.removesuffix(" mean") for name in rows[0] if name.endswith(" mean")]
    assert means == ["val/perplexity", "val/loss", "val/ema_perplexity"]


def test_forks_are_averaged_only_with_forks_of_the_same_experiment_and_step(
    write_run, write_fork, reported
):
    low = {"optimizer.lr": 0.01}
    parents = [write_run({"seed": seed}, name=f"parent{seed}") for seed in (0, 1)]
    other = write_run({"seed": 2, "optimizer.lr": 0.3}, name="other")
    write_run({**low, "seed": 3}, name="fresh")
    for seed, parent in enumerate(parents):
        write_fork(parent, 40, {**low, "seed": seed}, name=f"fork{seed}")
    write_fork(other, 40, {**low, "seed": 2}, name="cousin")
    write_fork(parents[0], 60, low, name="late")
    write_fork(other.with_name("gone"), 40, {**low, "seed": 4}, name="orphan")
    assert {row["runs"]: row["forked from"] for row in reported()[1]} == {
        "parent0 | parent1": "",
        "other": "",
        "fresh": "",
        "fork0 | fork1": "parent0 / parent1 at step 40",
        "cousin": "other at step 40",
        "late": "parent0 at step 60",
        "orphan": "gone at step 40",
    }


def test_folds_are_averaged_only_if_they_were_cut_from_the_same_rows(
    train, tmp_path, sweep, reported
):
    table = tmp_path / "rows.csv"
    job = ["data=table", f"data.path={table}", "data.target=kind", "data.folds=3"]
    for fold, shift in enumerate([0, 0, 1]):
        # As many rows each time. `rare` is constant in the training rows of one fold.
        rows = [f"{n / 3 + shift},{int(n == 0)},{'ab'[n % 2]}\n" for n in range(60)]
        table.write_text("".join(["x,rare,kind\n", *rows]))
        train(*job, "trainer.max_epochs=1", f"data.fold={fold}", f"run_dir={sweep / str(fold)}")
    assert {row["runs"] for row in reported(over=["data.fold"])[1]} == {"0 | 1", "2"}


@pytest.mark.extended
def test_folds_of_a_users_dataset_are_averaged_only_if_it_stayed_the_same(
    train, tmp_path, sweep, reported, monkeypatch
):
    (tmp_path / "shifting.py").write_text(
        "import os, torch\n"
        "def points():\n"
        "    x = torch.arange(30.0)[:, None] + int(os.environ['SHIFT'])\n"
        "    return torch.utils.data.TensorDataset(x, x / 30)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    job = ["model=linear", "data=custom", "data.train._target_=shifting.points", "data.folds=3"]
    for fold, shift in enumerate("001"):
        monkeypatch.setenv("SHIFT", shift)
        train(*job, "trainer.max_epochs=1", f"data.fold={fold}", f"run_dir={sweep / str(fold)}")
    assert {row["runs"] for row in reported(over=["data.fold"])[1]} == {"0 | 1", "2"}


def test_a_key_that_copies_the_fold_does_not_hide_different_data(write_run, reported):
    for fold, source in enumerate("aab"):
        checksums = {"val: source": source, "val: places": str(fold)}
        data = {"fingerprint": str(fold), "checksums": checksums}
        write_run({"data.fold": fold, "vars.fold": fold}, data=data)
    assert {row["runs"] for row in reported(over=["data.fold"])[1]} == {"run0 | run1", "run2"}


def test_a_sweeps_table_ranks_means_over_folds_and_shows_the_swept_keys(write_run):
    folders = []
    for lr, accs in {0.1: (0.5, 0.99, 0.5), 0.2: (0.7, 0.8, 0.9)}.items():
        for fold, acc in enumerate(accs):
            settings = {"optimizer.lr": lr, "data.fold": fold, "scheduler.min_factor": lr / 2}
            metrics = {"val/acc": acc} | ({"val/auroc": 0.75} if fold else {})
            folders.append(write_run(settings, metrics=metrics))
    heading, _, first, second = sweep_table(folders, ["optimizer.lr", "data.fold"]).split("\n")[2:6]
    assert heading.split() == ["#", "optimizer.lr", "n", "val/acc", "val/auroc", "remarks"]
    assert first.split()[:4] == ["1", "0.2", "3", "0.8000"]
    assert second.endswith("0.7500 ± 0.0000 (n=2)  val/auroc over 2 of 3")
    # What a swept option of the user's has set is all that tells the rows apart.
    assert "optimizer.lr" in sweep_table(folders, ["experiment", "data.fold"])


@pytest.mark.parametrize(
    ("values", "compares"),
    [
        ("data.train_size=40 data.train_size=null", False),
        ("data.group=shop data.group=null", False),
        ("data.train_size=900 data.train_size=null", True),  # The table has fewer rows.
    ],
)
def test_rows_that_held_out_other_samples_are_shown_with_a_caution(
    train, tmp_path, sweep, values, compares
):
    rows = [f"{n / 3},{n % 9},{'ab'[n % 2]}\n" for n in range(90)]
    (tmp_path / "rows.csv").write_text("".join(["x,shop,kind\n", *rows]))
    job = ["data=table", f"data.path={tmp_path / 'rows.csv'}", "data.target=kind", "model=linear"]
    job += ["data.folds=2", "trainer.max_epochs=1", "trainer.plot=false"]
    folders = [
        train(*job, value, f"data.fold={n}", f"seed={n}", f"run_dir={sweep / f'{row}-{n}'}").path
        for row, value in enumerate(values.split())
        for n in (0, 1)
    ]
    table = sweep_table(folders).splitlines()
    assert [(row.split()[0], row.split()[2]) for row in table[4:6]] == [("1", "2"), ("2", "2")]
    assert any("different val samples" in line for line in table) != compares
    with nullcontext() if compares else pytest.raises(UserError, match="different data"):
        anyrank.load_run(sweep)


def test_other_val_samples_that_no_key_asked_for_leave_a_best_run(write_run, reported, sweep):
    for length, acc in ((64, 0.9), (128, 0.5)):
        data = {"fingerprint": str(length), "checksums": {"val: places": str(length)}}
        write_run({"data.max_length": length}, name=str(length), acc=acc, data=data)
    assert "different val samples" in reported()[0]
    assert anyrank.load_run(sweep).path.name == "64"

import math

import pytest


def ranking(rows):
    return [(row["rank"], row["optimizer.lr"]) for row in rows]


def test_validation_decides_even_when_a_test_metric_was_optimized(write_run, reported):
    for lr, val, test in [(1, 0.7, 0.9), (2, 0.8, 0.6)]:
        metrics = {"val/acc": val, "test/acc": test}
        write_run({"optimizer.lr": lr}, metrics=metrics, optimized_metric="test/acc")
    text, rows = reported()
    assert ranking(rows) == [("1", "2"), ("2", "1")]
    assert "Ranked on val/acc, higher is better" in text
    assert "only a test metric" not in text


def test_a_users_metric_is_ranked_in_its_direction(write_run, reported):
    for lr, mae in [(1, 3.0), (2, 0.5)]:
        goal = {"optimized_metric": "val/mae", "optimized_mode": "min"}
        write_run({"optimizer.lr": lr}, metrics={"val/mae": mae, "val/loss": -mae}, **goal)
    assert ranking(reported()[1]) == [("1", "2"), ("2", "1")]


def test_ranking_on_a_test_metric_is_said_plainly(write_run, reported):
    write_run(metrics={"test/acc": 0.9}, optimized_metric="test/acc")
    text, _ = reported()
    assert "Ranked on test/acc" in text
    assert "only a test metric" in text


def test_a_test_score_never_competes_with_a_validation_score(write_run, reported):
    for lr, acc in [(1, 0.98), (2, 0.99)]:
        write_run({"optimizer.lr": lr}, metrics={"test/acc": acc}, optimized_metric="test/acc")
    write_run({"optimizer.lr": 3}, acc=0.1)
    text, rows = reported()
    assert ranking(rows) == [("1", "3"), ("", "2"), ("", "1")]
    assert "Not ranked, without a finite val/acc: 2 groups" in text


def test_different_goals_are_pointed_out(write_run, reported):
    write_run()
    regression = {"optimized_metric": "val/loss", "optimized_mode": "min"}
    write_run({"task.name": "regression"}, metrics={"val/loss": 2.0}, **regression)
    assert "optimize different things: acc (max), loss (min)" in reported()[0]


def test_a_diverged_seed_keeps_its_group_from_winning(write_run, reported):
    write_run({"optimizer.lr": 1}, acc=0.99)
    write_run({"optimizer.lr": 1, "seed": 1}, acc=math.nan)
    write_run({"optimizer.lr": 2}, acc=0.2)
    assert ranking(reported()[1]) == [("1", "2"), ("", "1")]


def test_a_metric_that_some_seeds_lack_shows_its_own_count(write_run, reported):
    write_run(metrics={"val/acc": 0.5, "test/acc": 0.25})
    write_run({"seed": 1})
    assert "0.2500 (n=1)" in reported()[0]


def test_runs_without_metrics_are_shown_unranked(write_run, reported):
    write_run(metrics={}, optimized_metric=None, optimized_mode=None)
    text, [row] = reported()
    assert (row["rank"], row["n"]) == ("", "1")
    assert "Nothing is ranked" in text


def test_scores_of_weights_that_val_chose_come_with_a_caution(write_run, reported):
    write_run(final_step=100, format_version=4)
    assert "optimistic" not in reported()[0]
    write_run({"seed": 1}, final_step=75, format_version=4)
    assert "the val scores are optimistic" in reported()[0]


def test_losses_under_different_class_weights_rank_nothing(write_run, reported):
    goal = {"optimized_metric": "val/loss", "optimized_mode": "min"}
    for lr, weight, loss, acc in [(1, None, 0.1, 0.5), (2, "balanced", 0.9, 0.7)]:
        metrics = {"val/loss": loss, "val/balanced_acc": acc}
        write_run({"optimizer.lr": lr, "task.weight": weight}, metrics=metrics, **goal)
    text, rows = reported()
    assert ranking(rows) == [("1", "2"), ("2", "1")]
    assert "Ranked on val/balanced_acc, higher" in text
    write_run({"optimizer.lr": 3}, metrics={"val/loss": 0.05}, **goal)
    text, rows = reported()
    assert not any(row["rank"] for row in rows)
    assert "different values of task.weight do not compare" in text


@pytest.mark.parametrize(("metric", "compares"), [("val/bleu", True), ("val/loss", False)])
def test_scores_per_token_compare_only_under_one_tokenizer(write_run, reported, metric, compares):
    metrics = {"val/loss": 1.0, "val/perplexity": 2.7, "val/bleu": 0.3}
    for name in "ab":
        data = {"text": {"tokenizer": name}}
        write_run({"model.name": name}, metrics=metrics, data=data, optimized_metric=metric)
    assert ("different data (tokenizer)" not in reported()[0]) == compares


@pytest.mark.parametrize(
    ("only_val", "shown"),
    [
        ([], "val/acc test/acc val/loss test/loss"),
        (["val/gap"], "val/acc test/acc val/gap val/loss test/loss"),
    ],
)
def test_a_table_shows_the_test_score_beside_each_val_score(write_run, reported, only_val, shown):
    names = [f"{s}/{name}" for s in ("val", "test") for name in ("acc", "loss", "auroc", "f1")]
    write_run(metrics=dict.fromkeys([*names, *only_val], 0.5))
    assert reported()[0].splitlines()[2].split()[2:] == shown.split()

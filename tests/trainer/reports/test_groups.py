import statistics

import pytest


def keys_of(rows):
    columns = list(rows[0])
    return columns[1 : columns.index("n")]


def test_seeds_give_the_mean_and_sample_deviation(write_run, reported):
    values = [0.91, 0.94, 0.99]
    for seed, acc in enumerate(values):
        write_run({"seed": seed}, acc=acc)
    write_run({"optimizer.lr": 0.5}, acc=0.8)
    text, (three, one) = reported()
    assert keys_of([three]) == ["optimizer.lr"]
    assert float(three["val/acc mean"]) == pytest.approx(statistics.mean(values))
    assert float(three["val/acc std"]) == pytest.approx(statistics.stdev(values))
    assert (three["n"], one["n"], one["val/acc std"]) == ("3", "1", "")
    assert "0.9467 ± 0.0404" in text
    assert "0.8000 ±" not in text


@pytest.mark.parametrize(
    "key", ["logger.name", "data.root", "data.num_workers", "trainer.log_every", "dist.timeout_s"]
)
def test_a_key_that_cannot_alter_results_splits_nothing(write_run, reported, key):
    write_run({key: 1})
    write_run({key: 2})
    text, rows = reported()
    assert [row["n"] for row in rows] == ["2"]
    assert key not in text


def test_the_root_of_an_image_folder_is_part_of_the_experiment(write_run, reported):
    for root in ("cats", "dogs"):
        write_run({"data.name": "image_folder", "data.root": root})
    text, rows = reported()
    assert keys_of(rows) == ["data.root"]
    assert "different data" in text


def test_a_whole_number_and_its_float_are_one_value(write_run, reported):
    write_run({"optimizer.lr": 1})
    write_run({"optimizer.lr": 1.0, "seed": 1})
    assert len(reported()[1]) == 1


def test_keys_that_follow_from_a_name_get_no_column(write_run, reported, sweep):
    write_run({"model.fc_dropout": 0.5, "optimizer.name": "adadelta", "optimizer.lr": 1.0})
    for depth in (20, 110):
        pyramid = {"model.name": "pyramidnet", "model._target_": "P", "model.alpha": 48}
        write_run({**pyramid, "model.depth": depth, "trainer.batch_size": 128})
    assert keys_of(reported()[1]) == ["model.name", "model.depth", "trainer.batch_size"]
    assert "model.alpha=<b>48</b>" in (sweep / "report.html").read_text()


def test_custom_models_are_told_apart_by_their_target(write_run, reported):
    for target in ("models.A", "models.B"):
        write_run({"model.name": "custom", "model._target_": target})
    assert keys_of(reported()[1]) == ["model._target_"]


def test_a_seed_resumed_on_other_ranks_stays_in_its_group(write_run, reported):
    write_run()
    write_run({"seed": 1, "dist.nproc": 4, "engine.name": "fsdp", "trainer.threads": 2})
    _, rows = reported()
    assert (keys_of(rows), [row["n"] for row in rows]) == ([], ["2"])


def test_a_sweep_over_engines_is_split_by_engine_alone(write_run, reported):
    for engine, seed, nproc in [("ddp", 0, 4), ("ddp", 1, 2), ("fsdp", 0, 2), ("fsdp", 1, 2)]:
        write_run({"engine.name": engine, "seed": seed, "dist.nproc": nproc})
    _, rows = reported()
    assert keys_of(rows) == ["engine.name"]
    assert [row["n"] for row in rows] == ["2", "2"]


def test_a_repeated_seed_is_pointed_out(write_run, reported):
    write_run({"seed": 7})
    write_run({"seed": 7})
    _, [row] = reported()
    assert row["remarks"] == "seed 7 repeated"

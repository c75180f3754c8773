"""Evaluating, predicting and exporting, from a run folder alone."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import anyrank
from anyrank.data.images import synthetic
from anyrank.general_util.errors import UserError
from anyrank.models.net import Net
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    NOISY,
    SMALL,
    assert_identical,
    extended,
    run_command,
    weights_of,
    write_image_folder,
)

FOLDER = ["data=image_folder", "trainer.max_epochs=2", "trainer.batch_size=8", "trainer.plot=false"]
FOLDER += ["trainer.device=cpu", "data.flip=true"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def run(reference, pictures):
    return reference(*FOLDER, f"data.root={pictures}")


def evaluated(capsys, run, *overrides, weights="final"):
    assert run_command("evaluate", run, *overrides, "--weights", weights) == 0
    output = capsys.readouterr().out
    return json.loads(output.splitlines()[-1]), output


def predicted(run, source, tmp_path):
    run_command("predict", run, source, "--output", tmp_path / "rows.csv", "--device=cpu")
    with (tmp_path / "rows.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_evaluate_repeats_the_runs_metrics_and_predict_agrees(run, pictures, capsys, tmp_path):
    metrics, output = evaluated(capsys, run)
    assert metrics == pytest.approx(json.loads((run / "run.json").read_text())["metrics"])
    assert (run / "confusion.png").exists()
    rows = predicted(run, pictures / "test", tmp_path)
    assert [row["input"] for row in rows] == sorted(map(str, pictures.glob("test/*/*")))
    right = [f"/{row['label']}/" in row["input"] for row in rows]
    assert np.mean(right) == metrics["test/acc"]
    assert f"{np.mean(right[:4]):.2%}" in next(
        n for n in output.splitlines() if n.startswith("cat")
    )
    assert predicted(run, pictures / "test/cat/0.png", tmp_path)[0]["label"] == rows[0]["label"]


def test_other_data_keeps_the_runs_class_numbers(run, pictures, capsys, tmp_path):
    shutil.copytree(pictures / "test/éléphant", tmp_path / "other/éléphant")
    rows = predicted(run, tmp_path / "other", tmp_path)
    metrics, _ = evaluated(capsys, run, f"data.root={tmp_path / 'other'}")
    assert metrics["test/count"] == 4
    assert len(list(run.glob("confusion-image_folder-*.png"))) == 1
    assert metrics["test/acc"] == np.mean([row["label"] == "éléphant" for row in rows])
    assert run_command("evaluate", run, "data=synthetic") == 2
    assert "Choose data that fits" in capsys.readouterr().err
    with pytest.raises(UserError, match="no effect on an evaluation"):
        evaluated(capsys, run, "seed=2")


def test_the_best_weights_give_the_best_value(run, capsys):
    best = json.loads((run / "run.json").read_text())["best_value"]
    assert evaluated(capsys, run, weights="best")[0]["val/acc"] == best


@pytest.mark.parametrize("workers", [0, extended(2)])
def test_streaming_trains_as_decoding_once_does(train, run, pictures, workers):
    streamed = ["data.cache_mb=0", f"data.num_workers={workers}", f"data.root={pictures}"]
    assert_identical(train(*FOLDER, *streamed).path, run)


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_a_broken_image_is_named(train, pictures, tmp_path, cache_mb):
    root = shutil.copytree(pictures / "train", tmp_path / "classes")
    (root / "dog/9.png").write_bytes((root / "dog/9.png").read_bytes()[:80])
    with pytest.raises(UserError, match=r"dog/9\.png") as error:
        train(*FOLDER, f"data.root={root}", f"data.cache_mb={cache_mb}")
    assert "Traceback" not in str(error.value)


def test_one_folder_of_classes_is_split(train, pictures):
    run = train(*FOLDER, f"data.root={pictures / 'train'}", "data.val_fraction=0.25")
    assert (run.metrics["val/count"], run.record["steps_per_epoch"]) == (9, 4)
    assert run.record["data"]["classes"] == ["cat", "dog", "éléphant"]


def test_arrays_may_be_pixels_or_ready_inputs(reference, tmp_path):
    run, pixels = reference(*SMALL), synthetic.images(5, 1, 12, 1, 10).inputs
    ready = (pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    chances, labels = anyrank.load_model(run)(ready).exp().max(1)
    for array in (pixels, pixels[..., 0], pixels.long(), ready, ready.double()):
        np.save(tmp_path / "x.npy", array.numpy())
        rows = predicted(run, tmp_path / "x.npy", tmp_path)
        assert [(row["input"], row["label"]) for row in rows] == [
            (str(index), str(label)) for index, label in enumerate(labels.tolist())
        ]
        assert [float(row["probability"]) for row in rows] == pytest.approx(chances.tolist(), 1e-5)
    for wrong in (np.zeros((5, 13, 13)), np.array([{}], dtype=object)):
        np.save(tmp_path / "x.npy", wrong)
        with pytest.raises(UserError, match=r"x\.npy"):
            predicted(run, tmp_path / "x.npy", tmp_path)


def test_a_regression_predicts_its_outputs(train, tmp_path):
    run = train("model=linear", "data.train_size=64", "trainer.plot=false")
    np.save(tmp_path / "x.npy", [[0.5, 2.0]])
    (row,) = predicted(run.path, tmp_path / "x.npy", tmp_path)
    expected = anyrank.load_model(run)(torch.tensor([[0.5, 2.0]])).item()
    assert float(row["output_0"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("state_dict", []),
        extended("pt2", []),
        pytest.param("onnx", [], marks=pytest.mark.slow),
        pytest.param("onnx", ["model=pyramidnet", "model.depth=8"], marks=pytest.mark.extended),
    ],
)
def test_each_export_gives_the_models_outputs(reference, tmp_path, kind, model):
    run, path = reference(*SMALL, *model), tmp_path / f"model.{kind}"
    run_command("export", run, "--format", kind, "--output", path)
    if kind == "state_dict":
        exported = Net((1, 12, 12)).eval()
        exported.load_state_dict(torch.load(path, weights_only=True))
    elif kind == "pt2":
        exported = torch.export.load(path).module()
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)

        def exported(inputs):
            return torch.from_numpy(session.run(None, {"input": inputs.numpy()})[0])

    for size in (1, 5):
        inputs = torch.randn(size, 3 if model else 1, 12, 12)
        expected = anyrank.load_model(run)(inputs)
        torch.testing.assert_close(exported(inputs), expected, atol=1e-4, rtol=1e-4)


def test_a_state_dict_named_safetensors_is_one(run, tmp_path):
    run_command("export", run, "--format=state_dict", "--output", tmp_path / "model.safetensors")
    torch.testing.assert_close(weights_of(tmp_path), weights_of(run), atol=0, rtol=0)


def test_an_output_never_overwrites_the_run(run):
    with pytest.raises(UserError, match="part of the run"):
        run_command("export", run, "--format=state_dict", "--output", run / "model.safetensors")


def test_evaluating_does_not_build_the_training_set(reference, capsys):
    run = reference(*NOISY)
    metrics, _ = evaluated(capsys, run, "data.train._target_=gone.Dataset")
    assert metrics == open_run(run).metrics


def test_names_that_look_like_formulas_stay_text(train, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pictures / "train", tmp_path / "classes"))
    for old, new in zip(("cat", "dog", "éléphant"), ("=1+1", "@SUM(A1)", "-x"), strict=True):
        Path(old).rename(new)
    rows = predicted(train(*FOLDER, "data.root=.").path, Path("=1+1"), tmp_path)
    assert {row["input"][:5] for row in rows} == {"'=1+1"}
    assert {row["label"] for row in rows} <= {"'=1+1", "'@SUM(A1)", "'-x"}


def test_choosing_other_final_weights_reports_no_damage(train, capsys):
    overfitting = ["model=mlp", "data.val_fraction=0.3", "optimizer.lr=0.03", "scheduler=constant"]
    stopping = ["optimized_metric=val/loss", "trainer.max_epochs=40", "trainer.patience=2"]
    run = train(*SMALL, *overfitting, *stopping)
    last, best = run.record["step"], run.record["best_step"]
    assert run_command("resume", run.path, "trainer.final_weights=last") == 0
    said = capsys.readouterr().out
    assert last != best and f"Finished at step {last}:" in said
    assert "damaged" not in said

"""The command, Python and `explain` give what plain code computes from the run's model."""

import csv
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import anyrank
from anyrank.general_util.errors import UserError
from tests import chats
from tests.support import ANYRANK, ROOT, extended, run_command, write_image_folder

STORED = ROOT / "tests/fixtures/table-v3"
TRIAL, NEW = (
    pd.read_csv(STORED / name, keep_default_na=False, na_values=[""])
    for name in ("trial.csv", "new.csv")
)
QUICK = [
    "trainer.plot=false",
    "trainer.device=cpu",
    "trainer.precision=fp32",
    "trainer.max_epochs=2",
]
TABLE = [*QUICK, "data=table", f"data.path={STORED / 'trial.csv'}"]
CLASSES = [*TABLE, "data.target=outcome", "data.drop=id", "data.val_fraction=0.5", "model=mlp"]
CLASSES += ["trainer.max_epochs=30", "optimizer.lr=0.01", "model.widths=[16]"]


@pytest.fixture
def predict(tmp_path):
    def frame_of(run, source, *more, **options):
        output = tmp_path / "predictions.csv"
        run_command("predict", run, source, *more, "--output", output, "--device=cpu")
        return pd.read_csv(output, keep_default_na=False, **options)

    return frame_of


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("pictures"))


def assert_same(found, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected, check_dtype=False, rtol=1e-5)


def test_a_table_run_of_the_last_release_predicts_and_evaluates_as_it_did(
    predict, tmp_path, capsys
):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/project/trial.csv", str(STORED / "trial.csv")))
    for source, name in ((STORED / "new.csv", "predictions.csv"), ("val", "val.csv")):
        assert_same(predict(run, source, "--trust").iloc[:, :3], pd.read_csv(STORED / name))
    for overrides, expected in (
        ([], {"val/loss": 1.0224837, "val/acc": 0.55, "val/count": 20}),
        ([f"data.path={STORED / 'new.csv'}"], {"test/loss": 0.9888804, "test/acc": 0.5}),
    ):
        assert run_command("evaluate", run, *overrides) == 0
        metrics = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, 1e-5)


def test_each_class_has_its_probability(reference, predict):
    found = predict(run := reference(*CLASSES), "val", "--keep=outcome")
    names = ["probability_better", "probability_same", "probability_worse"]
    assert list(found) == ["input", "outcome", "label", "probability", *names]
    assert list(found.outcome) == list(TRIAL.outcome[found.input])
    assert list("probability_" + found.label) == list(found[names].idxmax(axis=1))
    assert list(found.probability) == list(found[names].max(axis=1))
    of_truth = [row[f"probability_{row.outcome}"] for _, row in found.iterrows()]
    loss = anyrank.load_run(run).metrics["val/loss"]
    assert -np.log(of_truth).mean() == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_kept_columns_are_as_written(reference, predict, tmp_path, suffix):
    cells = ["007", "NA", "1.50", 'a,"b"\r\nc', " é ", "", "-3", "=1+1", *"wxyz"]
    new = NEW.assign(id=cells, label=range(12), input_label="x")
    new.to_csv(tmp_path / "new.csv", index=False, quoting=csv.QUOTE_MINIMAL)
    new.to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    new.to_parquet(tmp_path / "new.parquet")
    run, source = reference(*CLASSES), tmp_path / f"new.{suffix}"
    found = predict(run, source, "--keep", "id,label,input_label", dtype=str)
    assert list(found)[:5] == ["input", "id", "input_input_label", "input_label", "label"]
    assert list(found.id) == [cell.replace("=", "'=") for cell in cells]
    assert list(found.input_input_label) == list(map(str, range(12)))
    with pytest.raises(UserError, match="has no column 'ids'"):
        predict(run, source, "--keep=ids")


def test_an_output_is_not_named_as_another_format(reference, tmp_path):
    for words in (["predict", reference(*CLASSES), "val"], ["explain", reference(*CLASSES)]):
        with pytest.raises(UserError, match=r"Name a \.csv"):
            run_command(*words, "--output", tmp_path / "out.xlsx")


def test_python_gives_the_commands_answers_for_a_table(reference, predict, capsys):
    expected = predict(folder := reference(*CLASSES), STORED / "new.csv")
    run, frame = anyrank.load_run(folder), NEW.set_axis(list("lkjihgfedcba"))
    capsys.readouterr()
    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    assert_same(run.predict(frame), expected.set_axis(frame.index))
    rows = NEW.assign(seen=pd.to_datetime(NEW.seen)).to_dict("records")
    with ThreadPoolExecutor(4) as threads:
        singles = [answer for (answer,) in threads.map(run.predict, ([row] for row in rows))]
    assert_same(singles, expected.assign(input=0))
    assert json.loads(json.dumps(singles)) == singles
    assert before == (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )
    assert capsys.readouterr() == ("", "")
    assert run.predict([]) == [] and list(run.predict(frame[:0])) == list(expected)
    assert len(run.predict([dict.fromkeys(NEW), rows[0]])) == 2
    for wrong, message in (
        ([rows[0], rows[1] | {"age": "old"}], "row 2 of the column 'age'"),
        (frame.drop(columns="town"), "no column 'town'"),
        ([rows[0], "text"], "row 2"),
        (rows[0], "not a dict"),
    ):
        with pytest.raises(UserError, match=message):
            run.predict(wrong)


def test_labels_have_the_type_and_the_names_of_the_targets(train, predict, tmp_path):
    table = TRIAL.assign(old=(TRIAL.age > 50).astype(int), ill=TRIAL.outcome == "worse")
    table.to_csv(path := tmp_path / "labels.csv", index=False)
    given = [*TABLE, f"data.path={path}", "model=linear", "data.drop=[id,outcome]"]
    run = train(*given, "data.target=old", "task=binary")
    found = run.predict(table)
    assert list(found.label) == list((found.probability_1 > 0.5).astype(int))
    run = train(*given, "data.target=[old,ill]")
    assert_same(found := run.predict(table), predict(run.path, path))
    assert list(found.ill) == list(found.probability_ill > 0.5) and found.old.dtype == int


def test_python_gives_the_commands_answers_for_images(train, predict, pictures, tmp_path):
    run = train(*QUICK, "data=image_folder", f"data.root={pictures}", "model=linear")
    expected = predict(run.path, pictures / "test")
    assert_same(run.predict(list(expected.input)), expected)
    assert_same(
        run.predict(list(map(Image.open, expected.input))), expected.assign(input=range(12))
    )
    listed = pd.DataFrame({"file": expected.input.str.removeprefix(f"{pictures}/")})
    listed.to_csv(tmp_path / "listed.csv", index=False)
    assert_same(predict(run.path, tmp_path / "listed.csv"), expected.assign(input=range(12)))
    for wrong, message in (("gone.png", r"gone\.png"), (3, "row 2")):
        with pytest.raises(UserError, match=message):
            run.predict([expected.input[0], wrong])
    with pytest.raises(UserError, match="no file of rows"):
        predict(run.path, pictures / "test", "--keep=id")


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_images_with_a_table_of_labels_are_numbered_as_its_rows(
    train, predict, pictures, tmp_path, scheme
):
    files = sorted(path.relative_to(pictures) for path in pictures.glob("train/*/*"))
    labels = pd.DataFrame({"file": files, "weight": [None, *np.arange(35) + 0.5]})
    labels.to_csv(path := tmp_path / "labels.csv", index=False)
    given = [*QUICK, "data=image_folder", f"data.root={scheme}{pictures}"]
    run = train(*given, f"data.labels={scheme}{path}", "model=linear", "data.target=weight")
    val = predict(run.path, "val", "--keep=file,weight")
    assert list(val.file) == list(labels.file[val.input].map(str))
    assert list(run.predict(val).weight) == pytest.approx(list(val.weight), 1e-5)
    listed = predict(run.path, path).weight[val.input]
    assert list(listed) == pytest.approx(list(val.weight), 1e-5)
    errors = val.weight - val.input_weight
    assert errors.abs().mean() == pytest.approx(run.metrics["val/mae"], 1e-4)


@pytest.mark.gpu
def test_python_predicts_and_explains_on_a_gpu(reference, predict):
    expected = predict(folder := reference(*CLASSES), STORED / "new.csv")
    assert_same(anyrank.load_run(folder).predict(NEW), expected)
    assert run_command("explain", folder) == 0


def test_new_images_go_through_the_transform_of_a_users_dataset(train, predict, pictures):
    given = [*QUICK, "model=linear", "data=custom"]
    for split in ("train", "test"):
        given += [
            f"data.{split}._target_=exported.Pictures",
            f"+data.{split}.root={pictures / split}",
        ]
    run = train(
        *given, *(f"data.{k}._target_=exported.shrunk" for k in ("transform", "eval_transform"))
    )
    found = predict(run.path, pictures / "test")
    assert_same(found.drop(columns="input"), predict(run.path, "test").drop(columns="input"))


def test_a_model_that_samples_repeats_itself_and_moves_no_generator(train):
    sampling = ["model=custom", "model._target_=exported.Quirky", "+model.quirk=sampling"]
    run = train(*TABLE, "data.target=age", "data.drop=id", *sampling)
    before = torch.get_rng_state()
    assert run.predict(NEW).equals(run.predict(NEW)) and before.equal(torch.get_rng_state())


@pytest.mark.parametrize("text", [extended("first"), "[first,second]"])
def test_python_gives_the_commands_answers_for_text(train, predict, tmp_path, text):
    rows = [
        {"first": chats.word(n) * (n % 3 + 1), "second": chats.word(n + 40), "y": "xyz"[n % 3]}
        for n in range(20)
    ]
    path, base = (
        chats.write_rows(tmp_path / "rows.jsonl", rows),
        chats.save_base(tmp_path / "base", "bert"),
    )
    run = train(
        *chats.on_text(
            base, path, *QUICK, "data.target=y", f"data.text={text}", "data.val_fraction=0.3"
        )
    )
    expected, val = predict(run.path, path), predict(run.path, "val", "--keep=y")
    assert_same(val.drop(columns="y"), expected.iloc[val.input].reset_index(drop=True))
    assert list(val.y) == [rows[n]["y"] for n in val.input]
    texts = [row["first"] if text == "first" else (row["first"], row["second"]) for row in rows]
    for inputs in (rows, texts, pd.DataFrame(rows)):
        assert_same(run.predict(inputs), expected)
    with pytest.raises(UserError, match="row 2"):
        run.predict([rows[0], {"other": "a", "more": "b"}])


@pytest.mark.cold
def test_predicting_does_not_import_the_compiler(reference, spawn):
    words = ["predict", reference(*CLASSES), STORED / "new.csv", "--output=out.csv"]
    imported = spawn(ANYRANK[0], "-X", "importtime", *ANYRANK[1:], *words).finish()
    assert "torch._dynamo" not in imported


def test_importance_is_the_rise_in_loss_when_a_column_is_shuffled(reference, tmp_path, predict):
    run = anyrank.load_run(reference(*CLASSES))
    val = TRIAL.iloc[predict(run.path, "val").input]
    outputs = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for output in outputs:
        run_command("explain", run.path, "--output", output)
    found = pd.read_csv(outputs[0], index_col="column").importance
    assert outputs[0].read_text() == outputs[1].read_text() and found.is_monotonic_decreasing

    def loss_of(frame):
        chances = run.predict(frame).filter(like="probability_").to_numpy()
        return -np.log(chances[pd.get_dummies(frame.outcome).to_numpy()]).mean()

    # Every row with every row's value is what the shuffles give on average.
    pairs = val.loc[val.index.repeat(len(val))].reset_index(drop=True)
    expected = {
        name: loss_of(pairs.assign(**{name: np.tile(val[name], len(val))})) - loss_of(val)
        for name in ("age", "dose", "town", "seen")
    }
    assert dict(found) == pytest.approx(expected, abs=0.04)
    with pytest.raises(UserError, match="data=table"):
        run_command("explain", reference())

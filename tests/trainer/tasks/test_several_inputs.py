"""A sample (a, b, target) calls model(a, b)."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import two_inputs

import anyrank
from anyrank.general_util.errors import UserError
from tests.support import extended, run_command, weights_of
from tests.tables import read

GIVEN = [
    "data=custom",
    "data.train._target_=two_inputs.samples",
    "data.test._target_=two_inputs.samples",
    "+data.test.size=11",
    "model=custom",
    "model._target_=two_inputs.Model",
    "optimizer=sgd",
    "optimizer.momentum=0",
    "optimizer.weight_decay=0",
    "scheduler=constant",
    "trainer.batch_size=40",
    "trainer.micro_batch_size=13",
    "trainer.max_epochs=3",
    "trainer.plot=false",
    "trainer.device=cpu",
]
NUMBERS, WORDS, _ = two_inputs.samples(11).tensors


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["task=custom", "task._target_=two_inputs.loss"],
        extended(["task=custom", "task._target_=torch.nn.CrossEntropyLoss"]),
        pytest.param(["trainer.device=cuda", "trainer.precision=fp32"], marks=pytest.mark.gpu),
    ],
)
def test_training_is_the_plain_loop(overrides, train):
    run = train(*GIVEN, *overrides)
    numbers, words, labels = two_inputs.samples().tensors
    torch.manual_seed(0)
    model = two_inputs.Model(3)
    optimizer = torch.optim.SGD(model.parameters(), run.config["optimizer"]["lr"])
    for _ in range(3):
        two_inputs.loss(model(numbers, words), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(run.path), model.state_dict())


def test_predict_takes_a_split_or_an_archive(reference, tmp_path):
    folder = reference(*GIVEN)
    expected = anyrank.load_model(folder)(NUMBERS, WORDS).softmax(1).max(1)
    np.savez(tmp_path / "ordered.npz", NUMBERS, WORDS)
    np.savez(tmp_path / "named.npz", words=WORDS, numbers=NUMBERS)
    for source in (Path("test"), tmp_path / "ordered.npz", tmp_path / "named.npz"):
        run_command("predict", folder, source, "--output", tmp_path / "p.csv", "--device=cpu")
        rows = read(tmp_path / "p.csv")
        assert [int(row["label"]) for row in rows] == expected.indices.tolist()
        assert [float(r["probability"]) for r in rows] == pytest.approx(expected.values.tolist())
    np.savez(tmp_path / "uneven.npz", NUMBERS, WORDS[1:])
    np.savez(tmp_path / "one.npz", NUMBERS)
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    refusals = {"uneven.npz": "in length", "one.npz": "takes 2 inputs", "t.csv": "data=table"}
    for name, message in refusals.items():
        with pytest.raises(UserError, match=message):
            run_command(
                "predict", folder, tmp_path / name, "--output", tmp_path / "p.csv", "--device=cpu"
            )


@pytest.mark.parametrize("kind", ["pt2", extended("onnx")])
def test_an_export_takes_both_inputs(kind, reference, tmp_path):
    folder, path = reference(*GIVEN), tmp_path / f"model.{kind}"
    run_command("export", folder, "--format", kind, "--output", path)
    if kind == "pt2":
        outputs = torch.export.load(path).module()(NUMBERS, WORDS)
    else:
        inputs = {"input_0": NUMBERS.numpy(), "input_1": WORDS.numpy()}
        outputs = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, inputs)[0])
    torch.testing.assert_close(outputs, anyrank.load_model(folder)(NUMBERS, WORDS))


def test_a_model_of_one_input_is_refused(train):
    with pytest.raises(UserError, match="does not take 2 inputs"):
        train(*GIVEN, "model._target_=anyrank.models.linear.Linear")


@pytest.mark.slow
@pytest.mark.extended
def test_each_engine_agrees_or_refuses_by_name(reference, on_ranks, tmp_path):
    jobs = {name: [*GIVEN, f"engine={name}"] for name in ("ddp", "fsdp", "deepspeed")}
    errors = on_ranks(2, jobs | {"pipeline": [*GIVEN, "dist.pipeline_parallel=2"]})
    assert "engine=pipeline needs batches of (input tensor, target)" in errors.pop("pipeline")
    assert errors == dict.fromkeys(jobs)
    for name in jobs:
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(reference(*GIVEN)))

"""trainer.group_by_length and trainer.eval_precision."""

import lab
import pytest
import torch
from torch.nn import functional as F

from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, assert_has_weights, own, plain_loop, whole
from tests.support import SMALL, SMOOTH, weights_of

GROUPED = own("per_position", "Signals", "data.collate._target_=lab.pad_signals")
GROUPED += ["trainer.group_by_length=true", "trainer.micro_batch_size=null"]


def plain_signals():
    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return plain_loop(lab.per_position, lab.Signals(), loss_of, lab.pad_signals)


def test_grouping_pads_less_for_the_plain_loops_gradient(train, monkeypatch):
    pad, padded = lab.pad_signals, {}
    for grouped in (False, True):
        sizes = padded[grouped] = []

        def noting(samples, sizes=sizes):
            sizes.append((batch := pad(samples))[1].numel() * (len(samples) <= 4))
            return batch

        with monkeypatch.context() as patch:
            patch.setattr(lab, "pad_signals", noting)
            size = "null" if grouped else 4
            options = [f"trainer.group_by_length={grouped}", f"trainer.micro_batch_size={size}"]
            run = train(*GROUPED, *options)
        assert_has_weights(run.path, plain_signals())
    assert sum(padded[True]) < 0.95 * sum(padded[False])


def test_a_datasets_own_lengths_are_used_and_checked(train, monkeypatch):
    count = len(lab.Signals())
    monkeypatch.setattr(lab.Signals, "lengths", [3] * count, raising=False)
    train(*GROUPED)
    monkeypatch.setattr(lab.Signals, "lengths", [3] * (count - 1))
    with pytest.raises(UserError, match="a number for each"):
        train(*GROUPED)
    with pytest.raises(UserError, match="no effect with data=synthetic"):
        train(*SMALL, "trainer.group_by_length=true")


def test_eval_precision_changes_the_evaluation_alone(train):
    usual, half = (
        train(*own("Small", "Table"), f"trainer.eval_precision={p}") for p in ("fp32", "bf16")
    )
    torch.testing.assert_close(weights_of(half.path), weights_of(usual.path), atol=0, rtol=0)
    model, (inputs, targets) = lab.Small().eval(), whole(lab.Table())
    model.load_state_dict(weights_of(half.path))
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(inputs)
    expected = F.cross_entropy(outputs.float(), targets).item()
    assert half.metrics["test/loss"] == pytest.approx(expected, abs=1e-6)
    assert usual.metrics["test/loss"] != pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.extended
def test_both_keys_on_two_ranks(on_ranks, train, tmp_path):
    half = [*SMOOTH, "trainer.eval_precision=bf16"]
    engines = {name: ENGINES[name] for name in ("fsdp", "zero3")}
    engines["pipeline"] = ["dist.pipeline_parallel=2"]
    jobs = {name: [*half, *engine] for name, engine in engines.items()}
    jobs["grouped"] = [*GROUPED, "data.num_workers=1"]
    jobs = {name: [*job, f"run_dir={tmp_path / name}"] for name, job in jobs.items()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    assert_has_weights(tmp_path / "grouped", plain_signals())
    usual, expected = (train(*job).metrics["test/loss"] for job in (SMOOTH, half))
    for name in engines:
        loss = open_run(tmp_path / name).metrics["test/loss"]
        assert loss == pytest.approx(expected, abs=2e-3) and loss != pytest.approx(usual, abs=2e-6)

"""Where ranks hold parts of the model, a user's optimizer equals the plain loop or is refused."""

from functools import partial

import lab
import pytest
from torch.nn import functional as F

from tests.plain import ENGINES, assert_has_weights, own, plain_loop
from tests.support import assert_identical

updating = pytest.importorskip("updating")
pytestmark = pytest.mark.slow
LAYOUTS = ENGINES | {
    "pipeline": ["dist.pipeline_parallel=2"],
    "tensor": ["dist.tensor_parallel=2", "tensor_plan.column=['0']", "tensor_plan.row=['2']"],
}


def job(case, *more):
    name, layout = case.split("-")
    common = [word for word in own("Small", "Table") if not word.startswith("optimizer")]
    optimizer = ["optimizer=custom", f"optimizer._target_=updating.{name}", "optimizer.lr=0.05"]
    common.append("model._target_=updating.model")
    return [*common, *optimizer, "trainer.max_epochs=3", *LAYOUTS[layout], *more]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_an_optimizer_that_a_ranks_part_is_enough_for_is_the_plain_loop(on_ranks, tmp_path):
    cases = ["AdaGradNorm-fsdp", "LateLars-fsdp", "Lamb-fsdp", "LateLars-pipeline"]
    cases += ["Adan-pipeline", "Adan-zero2", "Lion-zero2", "Lion-tensor", "Noting-zero2"]
    jobs = {case: job(case, "trainer.keep_checkpoints=9") for case in cases}
    jobs["resumed"] = ["from=AdaGradNorm-fsdp:3", *jobs["AdaGradNorm-fsdp"]]
    jobs["noisy"] = job("Lion-pipeline", "optimizer._target_=stateful.Langevin")
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    assert_identical(tmp_path / "resumed", tmp_path / "AdaGradNorm-fsdp")
    for case in cases:
        make = partial(getattr(updating, case.split("-")[0]), lr=0.05)
        expected = plain_loop(
            updating.model, lab.Table(), cross_entropy, epochs=3, make_optimizer=make
        )
        assert_has_weights(tmp_path / case, expected)


def test_one_that_needs_other_ranks_parts_is_refused_before_the_first_step(on_ranks):
    cases = ["AdaGradNorm-pipeline", "AdaGradNorm-zero2", "Clipping-zero2", "LateLars-tensor"]
    jobs = {case: job(case) for case in cases}
    jobs["later"] = job("LateLars-zero2", "+optimizer.warmup=2000", "trainer.max_epochs=700")
    for error in on_ranks(2, jobs).values():
        assert "needs whole parameters, or a statistic over all of them" in error

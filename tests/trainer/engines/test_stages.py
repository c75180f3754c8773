import itertools

import pytest
import staged
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st

from anyrank.general_util.errors import UserError
from anyrank.models.net import Net
from anyrank.trainer.engines.pipeline import Trace, balance, choose_cuts
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import own
from tests.support import TRAIN, assert_agree, assert_identical


@given(st.lists(st.integers(0, 20), min_size=3, max_size=8), st.integers(1, 3))
def test_stages_are_as_even_as_any_cut_makes_them(costs, parts):
    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    every = itertools.combinations(range(1, len(costs)), parts - 1)
    assert dearest(balance(costs, parts, [True] * len(costs))) == min(map(dearest, every))


def test_each_stage_gets_a_layer_that_is_trained():
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(6)))
    assert choose_cuts(model, [Trace(model)], {}, 2, None) == ["3"]
    model[:4].requires_grad_(False)
    assert choose_cuts(model, [Trace(model)], {}, 2, None) == ["5"]


@pytest.mark.parametrize(
    ("count", "named", "message"),
    [(5, None, "4 layers"), (2, ["fc3"], "Did you mean fc"), (3, ["fc1", "conv2"], "in the order")],
)
def test_impossible_stages_are_refused(count, named, message):
    model = Net()
    with pytest.raises(UserError, match=message):
        choose_cuts(model, [Trace(model)], {}, count, named)


def test_stages_follow_the_models_own_forward_pass_in_each_mode():
    model, inputs = zoo.Viewing(3), torch.randn(2, 1, 6, 6)
    expected = model.eval()(inputs)
    trace = Trace(model)
    assert torch.equal(trace.stage("conv", None)(trace.stage(None, "conv")(inputs)), expected)
    assert not torch.equal(Trace(model.train()).stage(None, None)(inputs), expected)


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("counts", "it changes passes"),
        ("switches", "it changes first.training"),
        ("remembers", "it keeps features for its next pass"),
        ("draws", "it draws random numbers"),
        ("stops", "it switches gradients off"),
    ],
)
def test_what_a_stage_would_not_repeat_is_refused(habit, message):
    with pytest.raises(UserError, match=rf"(?s){message}.*engine=fsdp"):
        Trace(staged.Habitual(habit))


def test_a_hook_that_no_stage_would_call_is_refused():
    model = Net()
    model.register_forward_hook(lambda _model, _inputs, output: output * 2)
    with pytest.raises(UserError, match="the model itself has a hook"):
        Trace(model)


def test_a_frozen_layer_may_run_without_gradients_and_tracing_leaves_no_trace():
    model, inputs = staged.Habitual("stops"), torch.randn(2, 5)
    model.first.requires_grad_(False)
    stage = Trace(model).stage(None, None)
    assert model.features is None
    assert torch.equal(stage(inputs), model(inputs))


@pytest.mark.slow
def test_stages_follow_what_a_callback_anneals_also_on_resuming(on_ranks, train, tmp_path):
    config = own("Small", "Table", "model._target_=staged.Tempered", "trainer.checkpoint_every=2")
    config.append("+callbacks.anneal._target_=staged.Anneal")
    cut = [*config, "dist.pipeline_parallel=2"]
    jobs = {"run": cut, "resumed": ["from=run:2", *cut]}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    whole = train(*config)
    assert_agree(tmp_path / "run", whole.path, world_size=2, engine="pipeline")
    assert_identical(tmp_path / "resumed", tmp_path / "run")
    loss = open_run(tmp_path / "run").metrics["test/loss"]
    assert loss == pytest.approx(whole.metrics["test/loss"], abs=1e-5)


@pytest.mark.slow
def test_a_layer_that_a_callback_adds_to_another_stage_is_refused(spawn):
    config = own("Small", "Table", "model._target_=staged.Tempered", "dist.pipeline_parallel=2")
    config += ["+callbacks.grow._target_=staged.Grow", "dist.nproc=2", "run_dir=run"]
    assert "has come to call other layers" in spawn(*TRAIN, *config).finish(2)

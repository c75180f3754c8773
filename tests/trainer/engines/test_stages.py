import itertools

import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st

from anyrank.general_util.errors import UserError
from anyrank.models.net import Net
from anyrank.trainer.engines.pipeline import Trace, balance, choose_cuts


@given(st.lists(st.integers(0, 20), min_size=3, max_size=8), st.integers(1, 3))
def test_stages_are_as_even_as_any_cut_makes_them(costs, parts):
    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    every = itertools.combinations(range(1, len(costs)), parts - 1)
    assert dearest(balance(costs, parts)) == min(map(dearest, every))


@pytest.mark.parametrize(
    ("count", "named", "message"),
    [(5, None, "4 layers"), (2, ["fc3"], "Did you mean fc"), (3, ["fc1", "conv2"], "in the order")],
)
def test_impossible_stages_are_refused(count, named, message):
    model = Net()
    with pytest.raises(UserError, match=message):
        choose_cuts(model, [Trace(model, True)], {}, count, named)


def test_stages_follow_the_models_own_forward_pass_in_each_mode():
    model, inputs = zoo.Viewing(3), torch.randn(2, 1, 6, 6)
    expected = model.eval()(inputs)
    trace = Trace(model, training=False)
    first, second = trace.stage(model, None, "conv"), trace.stage(model, "conv", None)
    assert torch.equal(second(first(inputs)), expected)
    assert not torch.equal(Trace(model, training=True).stage(model, None, None)(inputs), expected)

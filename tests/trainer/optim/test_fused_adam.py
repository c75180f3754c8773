import pytest
import torch

from anyrank.trainer.optim import fused_adam


def trained(kind, step, **options):
    """With two groups, an unused weight, a changing rate, and tensors that are replaced."""
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(size)) for size in (5, 40, 3)]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0}]
    optimizer = kind(groups, lr=0.1, weight_decay=0.1, fused=True, **options)
    for number in range(9):
        for place, weight in enumerate(weights):
            weight.grad = None if (number + place) % 4 == 0 else torch.randn_like(weight)
        optimizer.param_groups[0]["lr"] *= 0.9
        weights[1].data = weights[1].data.clamp(-1, 1)
        if number == 5:
            optimizer.state[weights[0]]["exp_avg"] = torch.zeros(5)
        step(optimizer)
    return weights, optimizer.state_dict()["state"]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"amsgrad": True}])
def test_the_step_has_the_bits_of_torchs_own(kind, options):
    ours, torchs = (trained(kind, step, **options) for step in (fused_adam.step, kind.step))
    torch.testing.assert_close(ours, torchs, atol=0, rtol=0)


def test_hooks_see_every_step():
    calls = []

    def step(optimizer):
        with optimizer.register_step_post_hook(lambda *_: calls.append(1)):
            fused_adam.step(optimizer)

    trained(torch.optim.AdamW, step)
    assert len(calls) == 9

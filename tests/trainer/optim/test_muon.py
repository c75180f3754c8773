import pytest
import torch

from anyrank.general_util.errors import UserError
from anyrank.trainer.optim.muon import FilterMuon
from tests.support import SMALL, assert_identical, extended, history_of


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (20, 1, 2, 2)])
def test_a_step_applies_the_quintic_to_the_singular_values_of_the_momentum(shape):
    torch.manual_seed(0)
    filters = torch.nn.Parameter(torch.randn(shape, dtype=torch.float64))
    optimizer, expected, velocity = FilterMuon([filters], 0.1, 0.6), filters.detach().clone(), 0
    for _ in range(3):
        filters.grad = torch.randn_like(filters)
        velocity = 0.6 * velocity + filters.grad
        left, values, right = torch.linalg.svd((filters.grad + 0.6 * velocity).flatten(1), False)
        values = values / values.norm()
        for _ in range(3):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        expected = expected * shape[0] ** 0.5 / expected.norm()
        expected -= 0.1 * (left * values @ right).view(shape)
        optimizer.step()
        torch.testing.assert_close(filters.detach(), expected)


@pytest.mark.parametrize("name", ["cifar10_muon", extended("cifar10_94")])
def test_the_recipe_learns_and_resumes_exactly(train, tmp_path, name):
    sizes = ["data.train_size=192", "trainer.batch_size=48", "model.widths=[24,24]"]
    recipe = [f"experiment={name}", "data=synthetic", *SMALL, *sizes, "data.flip=alternate"]
    # The presets' rates are for batches that are 10 and 40 times as large.
    recipe += ["param_groups.0.optimizer.lr=2", "param_groups.1.optimizer.lr=1"]
    recipe += ["scheduler=constant", "trainer.max_epochs=6", "trainer.eval_every=8"]
    run = train(*recipe)
    losses = [line["train/loss"] for line in history_of(run.path) if "train/loss" in line]
    assert losses[-1] < 0.9 * losses[0]
    for epochs in (2, 6):
        resumed = train(*recipe, f"trainer.max_epochs={epochs}", f"run_dir={tmp_path / 'resumed'}")
    assert_identical(resumed.path, run.path)


def test_biases_are_refused(train):
    with pytest.raises(UserError, match="takes no biases"):
        train(*SMALL, "optimizer=preset/filter_muon")

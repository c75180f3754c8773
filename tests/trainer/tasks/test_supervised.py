import pytest
import torch
from torch.nn import functional as F

from anyrank.trainer.tasks.supervised import classification


def test_classification_takes_soft_targets_and_skips_padding():
    outputs, targets = torch.randn(1, 3, 5), torch.tensor([[0, 2, 1, -100, -100]])
    outputs[0, [0, 2, 0], [0, 1, 2]] = 9  # Two of the three counted positions are right.
    values = classification(outputs, targets)
    assert values["loss"].item() == pytest.approx(F.cross_entropy(outputs, targets).item())
    assert values["acc"] == pytest.approx(2 / 3)
    rows, soft = torch.randn(4, 3), torch.rand(4, 3).softmax(1)
    torch.testing.assert_close(
        classification(rows, soft)["loss"].mean(), F.cross_entropy(rows, soft)
    )

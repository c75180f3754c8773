"""What is built in needs no torchvision, and equals what torchvision has."""

import sys

import pytest
import torch
import torchvision

from anyrank.data.sources.official import KNOWN, official_source
from anyrank.models.resnet import resnet18


@pytest.mark.parametrize("name", KNOWN)
def test_the_download_addresses_and_checksums(name, monkeypatch):
    theirs = official_source(name)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    ours = vars(official_source(name)).copy()
    assert theirs is getattr(torchvision.datasets, name)
    assert set(ours.pop("mirrors", [])) <= set(getattr(theirs, "mirrors", []))
    assert ours == {key: getattr(theirs, key) for key in ours} != {}


def test_resnet18_has_the_same_names_weights_and_outputs():
    torch.manual_seed(0)
    ours = resnet18((3, 32, 32), 7)
    torch.manual_seed(0)
    theirs = torchvision.models.resnet18(num_classes=7)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(ours(images), theirs(images))

"""What is built in needs no torchvision, and equals what torchvision has."""

import torch
import torchvision

from anyrank.data.images.published import SETS
from anyrank.models.resnet import resnet18


def test_the_download_addresses_and_checksums():
    datasets = torchvision.datasets
    for name, theirs in (("mnist", datasets.MNIST), ("fashion_mnist", datasets.FashionMNIST)):
        assert f"{SETS[name].url}/" in theirs.mirrors
        assert list(SETS[name].downloads.items()) == theirs.resources
    for name, theirs in (("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)):
        assert f"{SETS[name].url}/{theirs.filename}" == theirs.url
        assert SETS[name].downloads == {theirs.filename: theirs.tgz_md5}


def test_resnet18_has_the_same_names_weights_and_outputs():
    torch.manual_seed(0)
    ours = resnet18((3, 32, 32), 7)
    torch.manual_seed(0)
    theirs = torchvision.models.resnet18(num_classes=7)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(ours(images), theirs(images))

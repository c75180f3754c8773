"""Where the published sets are downloaded from, and their checksums."""

from types import SimpleNamespace
from typing import Any

_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def _idx(mirror: str, *sums: str) -> SimpleNamespace:
    return SimpleNamespace(mirrors=[mirror], resources=list(zip(_IDX_FILES, sums, strict=True)))


def _cifar(name: str, md5: str) -> SimpleNamespace:
    url = f"https://www.cs.toronto.edu/~kriz/{name}"
    return SimpleNamespace(url=url, filename=name, tgz_md5=md5)


KNOWN = {
    "MNIST": _idx(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "FashionMNIST": _idx(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "CIFAR10": _cifar("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "CIFAR100": _cifar("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


def official_source(name: str) -> Any:
    """torchvision's class of that name, which follows the hosts as they move, or a stand-in."""
    try:
        from torchvision import datasets
    except (ImportError, RuntimeError):  # The second is a torchvision built for another torch.
        return KNOWN[name]
    return getattr(datasets, name)

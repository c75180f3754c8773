"""MNIST and Fashion-MNIST in the IDX format, gzipped or not."""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...general_util.errors import UserError
from .files import Labelled, PublishedSet, bad_file, read_unpacked


@dataclass(frozen=True)
class IdxSet(PublishedSet):
    first_labels: tuple[str, str]
    """Of the official training and test set. Unlike a checksum, they survive taking a subset."""

    def copies(self, root: Path) -> Iterator[list[Path]]:
        names = (self.folder.removesuffix("/raw"), self.title, self.title.lower(), self.name)
        for folder in (self.folder, *names, ""):
            yield [_as_spelled(root / folder, name) for name in self.downloads]

    def read(self, paths: list[Path]) -> tuple[Labelled, Labelled]:
        return self._read_split(*paths[:2]), self._read_split(*paths[2:])

    def _read_split(self, images_path: Path, labels_path: Path) -> Labelled:
        labels = self.checked_labels(labels_path, _read_array(labels_path, (), "labels"))
        start = "".join(map(str, labels[:20]))
        other = FASHION_MNIST if self is MNIST else MNIST
        if start in other.first_labels:
            raise UserError(
                f"{labels_path} belongs to {other.title}, not {self.title}: the two sets use the "
                f"same file names.\nUse data={other.name}, or set data.root to another folder."
            )
        images = _read_array(images_path, (28, 28), "images of 28×28 pixels")
        if len(images) != len(labels):
            raise UserError(
                f"{images_path} holds {len(images):,} images, but {labels_path} holds "
                f"{len(labels):,} labels.\nTake both files from the same copy of {self.title}."
            )
        return Labelled(images[..., None].copy(), labels)


def _as_spelled(folder: Path, official: str) -> Path:
    names = (official, official.replace("-idx", ".idx"))
    paths = [folder / name.removesuffix(suffix) for suffix in (".gz", "") for name in names]
    return next(filter(os.path.isfile, paths), folder / official)


def _read_array(path: Path, sample_shape: tuple[int, ...], what: str) -> np.ndarray:
    content, dimensions = read_unpacked(path), 1 + len(sample_shape)
    header = struct.Struct(f">{1 + dimensions}I")
    if len(content) <= header.size:
        raise bad_file(path, "is truncated")
    magic, count, *shape = header.unpack_from(content)
    if magic != 0x800 + dimensions or tuple(shape) != sample_shape:
        raise bad_file(path, f"is not an IDX file of {what}")
    values = np.frombuffer(content, np.uint8, offset=header.size)
    if len(values) != count * math.prod(shape):
        raise bad_file(path, f"is truncated or too long for the {count:,} samples that it declares")
    return values.reshape(count, *shape)


_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

MNIST = IdxSet(
    name="mnist",
    title="MNIST",
    classes=tuple("0123456789"),
    folder="MNIST/raw",
    url="https://ossci-datasets.s3.amazonaws.com/mnist",
    downloads={
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
    first_labels=("50419213143536172869", "72104149590690159734"),
)
FASHION_MNIST = IdxSet(
    name="fashion_mnist",
    title="Fashion-MNIST",
    classes=tuple(_CLOTHES.split(",")),
    folder="FashionMNIST/raw",
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    downloads={
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
    first_labels=("90030272550955791064", "92116146574573412480"),
)

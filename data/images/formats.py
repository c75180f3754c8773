"""The files of the published sets: CIFAR's binary and Python versions, and MNIST's IDX."""

import gzip
import hashlib
import io
import math
import os
import pickle
import struct
import tarfile
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...general_util.errors import UserError

# The largest official file, a CIFAR archive, unpacks to under 200 MB.
MAX_FILE_BYTES = 1_000_000_000


class Labelled(NamedTuple):
    images: np.ndarray  # uint8, N×H×W×C, C-contiguous and writable
    labels: np.ndarray  # int64


@dataclass(frozen=True)
class PublishedSet(ABC):
    name: str
    title: str
    classes: tuple[str, ...]
    folder: str
    """Where torchvision keeps it below the root. Downloads go there."""
    url: str
    downloads: dict[str, str]
    """The files at that URL, each with its MD5."""

    @abstractmethod
    def copies(self, root: Path) -> Iterator[list[Path]]:
        """The files that it takes, for each place where a copy may lie."""

    @abstractmethod
    def read(self, paths: list[Path]) -> tuple[Labelled, Labelled]:
        """The training and the test set of one copy."""

    def find(self, root: Path) -> list[Path] | None:
        return next((paths for paths in self.copies(root) if all(map(os.path.isfile, paths))), None)

    def checked_labels(self, path: Path, labels: np.ndarray) -> np.ndarray:
        if labels.max() >= len(self.classes):
            last = len(self.classes) - 1
            raise bad_file(path, f"holds the label {labels.max()}, but labels end at {last}")
        return labels.astype(np.int64)


def bad_file(path: Path, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}.\n"
        "Replace it with a good copy, or delete it and run with data.download=true."
    )


def read_unpacked(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek().startswith(b"\x1f\x8b\x08")
            content = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise bad_file(path, f"is a truncated or corrupt gzip file ({error})") from error
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror or error}.\n"
            "Check its permissions, or set data.root to another copy."
        ) from error
    if len(content) > MAX_FILE_BYTES:
        raise bad_file(path, f"holds more than the limit of {MAX_FILE_BYTES:,} bytes")
    return content


@dataclass(frozen=True)
class CifarSet(PublishedSet):
    binary_folder: str
    label_bytes: int
    """A binary record starts with this many labels, of which the last is the fine one."""
    label_key: str
    md5: dict[str, str]
    """The Python version's files, the test set last. The binary version's add ".bin"."""

    def copies(self, root: Path) -> Iterator[list[Path]]:
        for suffix, folder in ((".bin", self.binary_folder), ("", self.folder)):
            for place in (root / folder, root):
                yield [place / (name + suffix) for name in self.md5]
        for version in ("binary", "python"):
            yield [root / f"{self.title.lower()}-{version}.tar.gz"]

    def read(self, paths: list[Path]) -> tuple[Labelled, Labelled]:
        if len(paths) > 1:
            *train, test = (self._read_batch(path, read_unpacked(path)) for path in paths)
        else:
            archive, files = paths[0], files_in_archive(paths[0])
            names = [name + (".bin" if "binary" in archive.name else "") for name in self.md5]
            if missing := [name for name in names if name not in files]:
                raise bad_file(archive, f"lacks {', '.join(missing)}")
            *train, test = (self._read_batch(archive / name, files.pop(name)) for name in names)
        return Labelled(*map(np.concatenate, zip(*train, strict=True))), test

    def _read_batch(self, path: Path, content: bytes) -> Labelled:
        rows, labels = (self._binary if path.suffix == ".bin" else self._pickled)(path, content)
        red_green_blue = rows.reshape(-1, 3, 32, 32).swapaxes(0, 1)
        return Labelled(np.stack(list(red_green_blue), axis=-1), self.checked_labels(path, labels))

    def _binary(self, path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
        record = self.label_bytes + 3 * 32 * 32
        if not content or len(content) % record:
            raise bad_file(path, f"is truncated, or is not {self.title}")
        rows = np.frombuffer(content, np.uint8).reshape(-1, record)
        return rows[:, self.label_bytes :], rows[:, self.label_bytes - 1]

    def _pickled(self, path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
        # A pickle can run code. The bytes that are checked must be the very bytes that are loaded.
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != self.md5[path.name]:
            raise UserError(
                f"{path} is truncated or altered: its MD5 is not that of the official "
                f"{self.title} file, and no other pickle is loaded.\n"
                "Delete it and run with data.download=true, or use the binary version."
            )
        with warnings.catch_warnings():
            # NumPy deprecates the way in which these files, written by Python 2, spell a dtype.
            warnings.simplefilter("ignore")
            entries = pickle.loads(content, encoding="bytes")
        entries = {os.fsdecode(key): value for key, value in entries.items()}
        return entries["data"], np.asarray(entries[self.label_key])


def files_in_archive(path: Path) -> dict[str, bytes]:
    """By name, without their folder."""
    try:
        with tarfile.open(fileobj=io.BytesIO(read_unpacked(path)), mode="r:") as archive:
            files = {Path(m.name).name: archive.extractfile(m) for m in archive if m.isfile()}
            return {name: file.read() for name, file in files.items() if file}
    except tarfile.TarError as error:
        raise bad_file(path, f"is not a whole tar archive ({error})") from error


_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle
    bowl boy bridge bus butterfly camel can castle caterpillar cattle
    chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
    lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree
    plain plate poppy porcupine possum rabbit raccoon ray road rocket
    rose sea seal shark shrew skunk skyscraper snail snake spider
    squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

CIFAR10 = CifarSet(
    name="cifar10",
    title="CIFAR-10",
    classes=tuple(_CIFAR10_CLASSES.split()),
    binary_folder="cifar-10-batches-bin",
    folder="cifar-10-batches-py",
    url="https://www.cs.toronto.edu/~kriz",
    downloads={"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    label_bytes=1,
    label_key="labels",
    md5={
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
    },
)
CIFAR100 = CifarSet(
    name="cifar100",
    title="CIFAR-100",
    classes=tuple(_CIFAR100_CLASSES.split()),
    binary_folder="cifar-100-binary",
    folder="cifar-100-python",
    url="https://www.cs.toronto.edu/~kriz",
    downloads={"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    label_bytes=2,
    label_key="fine_labels",
    md5={
        "train": "16019d7e3df5f24257cddd939b257f8d",
        "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    },
)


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

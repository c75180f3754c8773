"""MNIST, Fashion-MNIST and CIFAR: their file formats, and downloading them if they are missing."""

import gzip
import hashlib
import io
import math
import multiprocessing.pool
import os
import pickle
import struct
import tarfile
import time
import urllib.request
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from ...general_util.errors import UserError
from ...general_util.files import replacing
from ...general_util.tensors import digest
from .. import log
from ..hash_samples import Survey, keys_of_rows
from ..read_samples import TensorSamples
from ..splits import DataInfo, Splits
from .transforms import ImageSource

# The largest official file, a CIFAR archive, unpacks to under 200 MB.
MAX_FILE_BYTES = 1_000_000_000
# A firewall that drops packets looks like a slow host, so a host may be silent for this long.
SILENCE_S = 20.0
Labelled = tuple[np.ndarray, np.ndarray]
"""Images as N×H×W×C bytes, contiguous and writable, and their labels as int64."""


class PublishedImages(ImageSource):
    def load(self) -> tuple[Splits, DataInfo]:
        data, root = self.data, self.root
        found = load_published(data.name, root, data.download, data.mirror, data.download_timeout_s)
        train, test = (TensorSamples(torch.from_numpy(x), torch.from_numpy(y)) for x, y in found)
        height, width, channels = train.inputs.shape[1:]
        mark = digest(train.inputs, train.targets, test.inputs, test.targets)
        info = self.describe([channels, height, width], SETS[data.name].classes, mark)
        return {"train": train, "test": test}, info

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        columns, size = [samples.inputs.numpy(), samples.targets.numpy()], len(samples)
        return Survey(size, keys={"samples": keys_of_rows(columns, np.arange(size))})


@dataclass(frozen=True)
class PublishedSet:
    """A subclass lists the files for each place where `copies` may lie, and can `read` one copy."""

    name: str
    title: str
    classes: tuple[str, ...]
    folder: str
    """Where torchvision keeps it below the root. Downloads go there."""
    url: str
    downloads: dict[str, str]
    """The files at that URL, each with its MD5."""

    def checked_labels(self, path: Path, labels: np.ndarray) -> np.ndarray:
        if labels.max() >= len(self.classes):
            last = len(self.classes) - 1
            raise _bad_file(path, f"holds the label {labels.max()}, but labels end at {last}")
        return labels.astype(np.int64)


def _bad_file(path: Path, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}.\n"
        "Replace it with a good copy, or delete it and run with data.download=true."
    )


def _read_unpacked(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek().startswith(b"\x1f\x8b\x08")
            content = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _bad_file(path, f"is a truncated or corrupt gzip file ({error})") from error
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror or error}.\n"
            "Check its permissions, or set data.root to another copy."
        ) from error
    if len(content) > MAX_FILE_BYTES:
        raise _bad_file(path, f"holds more than the limit of {MAX_FILE_BYTES:,} bytes")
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
            *train, test = (self._read_batch(path, _read_unpacked(path)) for path in paths)
        else:
            archive, files = paths[0], _files_in(paths[0], _read_unpacked(paths[0]), "r:")
            names = [name + (".bin" if "binary" in archive.name else "") for name in self.md5]
            if missing := [name for name in names if name not in files]:
                raise _bad_file(archive, f"lacks {', '.join(missing)}")
            *train, test = (self._read_batch(archive / name, files.pop(name)) for name in names)
        images, labels = map(np.concatenate, zip(*train, strict=True))
        return (images, labels), test

    def _read_batch(self, path: Path, content: bytes) -> Labelled:
        if path.suffix != ".bin":
            rows, labels = self._unpickled(path, content)
        elif not content or len(content) % (record := self.label_bytes + 3 * 32 * 32):
            raise _bad_file(path, f"is truncated, or is not {self.title}")
        else:
            records = np.frombuffer(content, np.uint8).reshape(-1, record)
            rows, labels = records[:, self.label_bytes :], records[:, self.label_bytes - 1]
        images = np.stack(list(rows.reshape(-1, 3, 32, 32).swapaxes(0, 1)), axis=-1)
        return images, self.checked_labels(path, labels)

    def _unpickled(self, path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
        # A pickle can run code. The bytes that are checked must be the very bytes that are loaded.
        if _md5(content) != self.md5[path.name]:
            raise UserError(
                f"{path} is truncated or altered: its MD5 is not that of the official "
                f"{self.title} file, and no other pickle is loaded.\n"
                "Delete it and run with data.download=true, or use the binary version."
            )
        # NumPy deprecates the way in which these files, written by Python 2, spell a dtype.
        with warnings.catch_warnings(action="ignore"):
            entries = pickle.loads(content, encoding="bytes")
        entries = {os.fsdecode(key): value for key, value in entries.items()}
        return entries["data"], np.asarray(entries[self.label_key])


def _files_in(path: Path, content: bytes, mode: Any) -> dict[str, bytes]:
    """Those of an archive, by name, without their folder."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode=mode) as archive:
            files = {Path(m.name).name: archive.extractfile(m) for m in archive if m.isfile()}
            return {name: file.read() for name, file in files.items() if file}
    except tarfile.TarError as error:
        raise _bad_file(path, f"is not a whole tar archive ({error})") from error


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
        return images[..., None].copy(), labels


def _as_spelled(folder: Path, official: str) -> Path:
    names = (official, official.replace("-idx", ".idx"))
    paths = [folder / name.removesuffix(suffix) for suffix in (".gz", "") for name in names]
    return next(filter(os.path.isfile, paths), folder / official)


def _read_array(path: Path, sample_shape: tuple[int, ...], what: str) -> np.ndarray:
    content, dimensions = _read_unpacked(path), 1 + len(sample_shape)
    header = struct.Struct(f">{1 + dimensions}I")
    if len(content) <= header.size:
        raise _bad_file(path, "is truncated")
    magic, count, *shape = header.unpack_from(content)
    if magic != 0x800 + dimensions or tuple(shape) != sample_shape:
        raise _bad_file(path, f"is not an IDX file of {what}")
    values = np.frombuffer(content, np.uint8, offset=header.size)
    if len(values) != count * math.prod(shape):
        raise _bad_file(path, f"is truncated or too long for the {count:,} samples in its header")
    return values.reshape(count, *shape)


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
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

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
SETS: dict[str, Any] = {found.name: found for found in (MNIST, FASHION_MNIST, CIFAR10, CIFAR100)}


def load_published(
    name: str, root: Path, download: bool, mirror: str | None, timeout_s: float
) -> Iterable[Labelled]:
    """The training and the test set. Nothing is locked or written unless files are missing."""
    dataset, reason = SETS[name], "data.download=false forbids downloading it."
    if download and not _whole_copy(dataset, root):
        reason = _download(dataset, root, (mirror or dataset.url).rstrip("/"), timeout_s)
    if paths := _whole_copy(dataset, root):
        return dataset.read(paths)
    what = f"{dataset.title} is not in {root}."
    if begun := [paths for paths in dataset.copies(root) if any(map(os.path.isfile, paths))]:
        lacking = ", ".join(path.name for path in begun[0] if not os.path.isfile(path))
        what = f"The copy of {dataset.title} in {begun[0][0].parent} lacks {lacking}."
    # Sets whose files have the same names cannot share the root.
    place = root / dataset.folder if len(dataset.downloads) > 1 else root
    raise UserError(
        f"{what} {reason}\nPut {', '.join(dataset.downloads)}, unpacked or not, in {place}, or "
        "set data.root to the folder that holds a copy. data=synthetic needs no files."
    )


def _whole_copy(dataset: Any, root: Path) -> list[Path] | None:
    return next((paths for paths in dataset.copies(root) if all(map(os.path.isfile, paths))), None)


def _download(dataset: PublishedSet, root: Path, base: str, timeout_s: float) -> str:
    """Into torchvision's layout, unless another process is first. Returns why it failed, or ""."""
    folder, lock = root / dataset.folder, root / f".anyrank-{dataset.name}.lock"
    deadline = time.monotonic() + timeout_s
    log.info("Downloading %s from %s to %s.", dataset.title, base, folder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout_s), multiprocessing.pool.ThreadPool(1) as pool:
            for name, md5 in () if _whole_copy(dataset, root) else dataset.downloads.items():
                # In a thread, since a host that sends a byte now and then outlasts any time-out.
                fetching = pool.apply_async(_fetch, [f"{base}/{name}"])
                if _md5(content := fetching.get(deadline - time.monotonic())) != md5:
                    return f"{base}/{name} does not have the official MD5."
                files = {name: content}
                if name.endswith(".tar.gz"):
                    files = _files_in(folder / name, content, "r:gz")
                folder.mkdir(parents=True, exist_ok=True)
                # Readers take no lock, so a file gets its real name only when it is whole.
                for missing in (file for file in files if not (folder / file).exists()):
                    with replacing(folder / missing) as unfinished:
                        unfinished.write_bytes(files[missing])
    except Timeout:
        return f"Another process still downloads it after {timeout_s:g} s."
    except multiprocessing.TimeoutError:
        return f"The download exceeded its time limit of {timeout_s:g} s."
    except (OSError, HTTPException, ValueError) as error:
        return f"Downloading it from {base} failed: {error}."
    return ""


def _fetch(url: str) -> bytes:
    """Up to MAX_FILE_BYTES, with a progress bar on a terminal."""
    with urllib.request.urlopen(url, timeout=SILENCE_S) as response:
        size = int(response.headers.get("Content-Length") or 0)
        with tqdm.wrapattr(response, "read", size, leave=False, disable=None) as shown:
            return b"".join(shown.read(2**20) for _ in range(MAX_FILE_BYTES // 2**20))


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()

"""MNIST, Fashion-MNIST and CIFAR: their file formats, and downloading them if they are missing."""

import gzip
import hashlib
import io
import os
import pickle
import tarfile
import time
import urllib.request
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from ...general_util import UserError, log, replacing
from ...general_util.tensors import digest
from ..cache import data_homes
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
        data, root = self.data, data_homes(self.data.root)[0]
        found = load_published(data.name, root, data.download, data.mirror, data.download_timeout_s)
        train, test = (TensorSamples(torch.from_numpy(x), torch.from_numpy(y)) for x, y in found)
        height, width, channels = train.inputs.shape[1:]
        mark = digest(train.inputs, train.targets, test.inputs, test.targets)
        info = self.describe([channels, height, width], SETS[data.name].classes, mark)
        return {"train": train, "test": test}, info

    def survey(self, split: str, samples: Any, info: DataInfo) -> Survey:
        columns, size = [samples.inputs.numpy(), samples.targets.numpy()], len(samples)
        return Survey(size, keys={"samples": keys_of_rows(columns, np.arange(size))})


class PublishedSet(NamedTuple):
    title: str
    classes: list[str]
    folders: tuple[str, ...]
    """Where a copy may lie below the root. The first is torchvision's, and downloads go there."""
    url: str
    downloads: dict[str, str]
    """The files at that URL, each with its MD5."""
    pickles: dict[str, str]
    """Likewise the files in CIFAR's archive, the test set last. The binary version's add .bin."""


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

SETS = {
    "cifar10": PublishedSet(
        "CIFAR-10",
        _CIFAR10_CLASSES.split(),
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        pickles={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
        },
    ),
    "cifar100": PublishedSet(
        "CIFAR-100",
        _CIFAR100_CLASSES.split(),
        ("cifar-100-python", "cifar-100-binary"),
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        {"train": "16019d7e3df5f24257cddd939b257f8d", "test": "f0ef6b0ae62326f3e7ffdfab6717acfc"},
    ),
    "mnist": PublishedSet(
        "MNIST",
        list("0123456789"),
        ("MNIST/raw", "MNIST", "mnist"),
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        pickles={},
    ),
    "fashion_mnist": PublishedSet(
        "Fashion-MNIST",
        _CLOTHES.split(","),
        ("FashionMNIST/raw", "FashionMNIST", "Fashion-MNIST", "fashion-mnist", "fashion_mnist"),
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        pickles={},
    ),
}
# These two sets have the same file names. Unlike a checksum, the first labels survive a subset.
_SET_BY_FIRST_LABELS = {
    **dict.fromkeys(("50419213143536172869", "72104149590690159734"), "mnist"),
    **dict.fromkeys(("90030272550955791064", "92116146574573412480"), "fashion_mnist"),
}


def load_published(
    name: str, root: Path, download: bool, mirror: str | None, timeout_s: float
) -> list[Labelled]:
    """The training and the test set. Nothing is locked or written unless files are missing."""
    dataset, reason = SETS[name], "data.download=false forbids downloading it"
    if download and not _whole_copy(dataset, root):
        try:
            _download(dataset, root, (mirror or dataset.url).rstrip("/"), timeout_s)
        except (OSError, HTTPException, ValueError) as error:
            reason = f"downloading it failed: {error}"
    if not (paths := _whole_copy(dataset, root)):
        raise UserError(
            f"{dataset.title} is not in {root}, and {reason.rstrip('.')}.\nPut "
            f"{', '.join(dataset.downloads)}, unpacked or not, in "
            f"{root if dataset.pickles else root / dataset.folders[0]}, or set data.root to the "
            "folder that holds a copy. data=synthetic needs no files."
        )
    if not dataset.pickles:
        return [_read_idx_split(name, *paths[:2]), _read_idx_split(name, *paths[2:])]
    *train, test = (_read_cifar_batch(dataset, *file) for file in _cifar_files(dataset, paths))
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return [(images, labels), test]


def _whole_copy(dataset: PublishedSet, root: Path) -> list[Path]:
    """Its files, or else its archive, or else nothing."""
    for folder in (*dataset.folders, ""):
        paths = [_as_spelled(root / folder, name) for name in dataset.pickles or dataset.downloads]
        if all(map(os.path.isfile, paths)):
            return paths
    archives = [root / f"{dataset.title.lower()}-{kind}.tar.gz" for kind in ("binary", "python")]
    return list(filter(os.path.isfile, archives))[:1]


def _as_spelled(folder: Path, official: str) -> Path:
    stems = [name.removesuffix(".gz") for name in (official, official.replace("-idx", ".idx"))]
    paths = [folder / (stem + suffix) for suffix in (".bin", "", ".gz") for stem in stems]
    return next(filter(os.path.isfile, paths), folder / official)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Whatever fails within this is a fault of that file."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        raise UserError(
            f"{path} is truncated, wrong or unreadable: {error}.\nReplace it with a good copy, or "
            "delete it and run with data.download=true."
        ) from error


def _unpacked(path: Path) -> bytes:
    """A file over the limit is cut short, and so is taken for damaged."""
    with _naming(path), path.open("rb") as file:
        is_gzipped = file.peek().startswith(b"\x1f\x8b\x08")
        return (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES)


def _files_in(path: Path, content: bytes, mode: Any) -> dict[str, bytes]:
    """Those of a tar archive, by name, without their folder."""
    with _naming(path), tarfile.open(fileobj=io.BytesIO(content), mode=mode) as archive:
        files = {Path(m.name).name: archive.extractfile(m) for m in archive if m.isfile()}
        return {name: file.read() for name, file in files.items() if file}


def _checked_labels(dataset: PublishedSet, labels: np.ndarray) -> np.ndarray:
    if labels.max() >= len(dataset.classes):
        raise ValueError(f"it holds the label {labels.max()}, which {dataset.title} does not have")
    return labels.astype(np.int64)


def _read_idx_split(name: str, images_path: Path, labels_path: Path) -> Labelled:
    with _naming(labels_path):
        labels = _checked_labels(SETS[name], _idx_array(_unpacked(labels_path), ()))
    if (actual := _SET_BY_FIRST_LABELS.get("".join(map(str, labels[:20])), name)) != name:
        raise UserError(
            f"{labels_path} belongs to {SETS[actual].title}, not {SETS[name].title}.\nUse "
            f"data={actual}, or set data.root to another folder."
        )
    with _naming(images_path):
        images = _idx_array(_unpacked(images_path), (28, 28))
        return images.reshape(len(labels), 28, 28, 1).copy(), labels


def _idx_array(content: bytes, sample_shape: tuple[int, ...]) -> np.ndarray:
    magic, count, *shape = (header := np.frombuffer(content, ">u4", 2 + len(sample_shape))).tolist()
    if (magic, *shape) != (0x801 + len(sample_shape), *sample_shape):
        raise ValueError(f"its IDX header is not that of {'28×28 images' if shape else 'labels'}")
    return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(count, *shape)


def _cifar_files(dataset: PublishedSet, paths: list[Path]) -> Iterator[tuple[Path, bytes]]:
    if len(paths) > 1:
        return zip(paths, map(_unpacked, paths), strict=True)
    files = _files_in(paths[0], _unpacked(paths[0]), "r:")
    names = [name + (".bin" if "binary" in paths[0].name else "") for name in dataset.pickles]
    return ((paths[0] / name, files.pop(name, b"")) for name in names)


def _read_cifar_batch(dataset: PublishedSet, path: Path, content: bytes) -> Labelled:
    with _naming(path):
        if path.suffix == ".bin":  # A record of CIFAR-100 starts with a coarse label.
            first = 1 if len(dataset.classes) == 10 else 2
            records = np.frombuffer(content, np.uint8).reshape(-1, first + 3 * 32 * 32)
            rows, labels = records[:, first:], records[:, first - 1]
        # A pickle can run code. The bytes that are checked must be the very bytes that are loaded.
        elif _md5(content) == dataset.pickles[path.stem]:
            # NumPy deprecates the way in which these files, written by Python 2, spell a dtype.
            with warnings.catch_warnings(action="ignore"):
                entries = pickle.loads(content, encoding="latin1")
            rows, labels = entries["data"], entries.get("fine_labels") or entries["labels"]
        else:
            raise ValueError("its MD5 is not the official one, and no other pickle is loaded")
        images = np.stack(list(rows.reshape(-1, 3, 32, 32).swapaxes(0, 1)), axis=-1)
        return images, _checked_labels(dataset, np.asarray(labels))


def _download(dataset: PublishedSet, root: Path, base: str, timeout_s: float) -> None:
    """Into torchvision's layout, unless another process is first."""
    folder, deadline = root / dataset.folders[0], time.monotonic() + timeout_s
    log.info("Downloading %s from %s to %s.", dataset.title, base, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".anyrank.lock", timeout_s):
        for name, md5 in () if _whole_copy(dataset, root) else dataset.downloads.items():
            if _md5(content := b"".join(_pieces_at(f"{base}/{name}", deadline))) != md5:
                raise ValueError(f"{base}/{name} does not have the official MD5")
            if dataset.pickles:
                files = _files_in(folder, content, "r:gz")
            else:  # Unpacked too, or else each start would do that.
                files = {name.removesuffix(".gz"): gzip.decompress(content), name: content}
            # Readers take no lock, so a file gets its real name only when it is whole.
            for missing in (file for file in files if not (folder / file).exists()):
                with replacing(folder / missing) as unfinished:
                    unfinished.write_bytes(files[missing])


def _pieces_at(url: str, deadline: float) -> Iterator[bytes]:
    silence_s = min(SILENCE_S, max(deadline - time.monotonic(), 0.01))
    with urllib.request.urlopen(url, timeout=silence_s) as response:
        # read1 gives what has come, so a host that sends a byte now and then meets the deadline.
        while piece := response.read1(2**20):
            if time.monotonic() > deadline:
                raise TimeoutError("it took longer than data.download_timeout_s")
            yield piece


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()

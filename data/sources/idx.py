"""MNIST and Fashion-MNIST in the IDX format, gzipped or not."""

import gzip
import io
import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...general_util.errors import UserError

MAX_SAMPLES = 1_000_000
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)

_IMAGE_SHAPE = (28, 28)
_CHUNK = 1 << 20
_BEST_DEFLATE_RATIO = 1032

Split = tuple[np.ndarray, np.ndarray]


def bad_file(path: Path | str, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}.\n"
        "Replace it with a good copy, or delete it and run with data.download=true."
    )


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file, through gzip if it is gzipped, and name it if reading fails."""
    try:
        with path.open("rb") as file:
            # Browsers unpack files and keep their names, so the suffix proves nothing.
            head = file.peek(64)[:64]
            if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                raise bad_file(path, "is a web page, probably saved by a download that failed")
            if head.startswith(b"\x1f\x8b\x08"):
                with gzip.GzipFile(fileobj=file) as stream:
                    yield stream
            else:
                yield file
    except EOFError as error:
        raise bad_file(path, "is truncated") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise bad_file(path, f"is a corrupt gzip file ({error})") from error
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror or error}.\n"
            "Check its permissions, or set data.root to another copy."
        ) from error


def check_labels(path: Path | str, labels: np.ndarray, classes: int) -> None:
    if labels.max() >= classes:
        raise bad_file(path, f"holds the label {labels.max()}, but labels end at {classes - 1}")


@dataclass(frozen=True)
class IdxSet:
    name: str
    title: str
    classes: tuple[str, ...]
    # Where to look below the root. The first is torchvision's, and downloads go there.
    folders: tuple[str, ...]
    # The first training and test labels of the official files. Unlike a checksum,
    # they survive repacking and taking a subset.
    first_labels: tuple[str, str]

    def candidates(self, root: Path) -> Iterator[dict[str, Path | None]]:
        """For each place that may hold the set: the files it needs, and those that it has."""
        for folder in (*self.folders, "raw", ""):
            yield {name: _find(root / folder, name) for name in FILES}

    def read(self, paths: list[Path]) -> tuple[Split, Split]:
        return self._read_split(paths[0], paths[1]), self._read_split(paths[2], paths[3])

    def _read_split(self, images_path: Path, labels_path: Path) -> Split:
        with unpacked(labels_path) as stream:
            count = _read_header(stream, labels_path, ())
            labels = _read_body(stream, labels_path, (count,))
        check_labels(labels_path, labels, len(self.classes))
        self._refuse_lookalike(labels_path, labels)
        with unpacked(images_path) as stream:
            count = _read_header(stream, images_path, _IMAGE_SHAPE)
            if count != len(labels):
                raise UserError(
                    f"{images_path} declares {count:,} images, "
                    f"but {labels_path} holds {len(labels):,} labels.\n"
                    f"Take both files from the same copy of {self.title}."
                )
            images = _read_body(stream, images_path, (count, *_IMAGE_SHAPE, 1))
        return images, labels.astype(np.int64)

    def _refuse_lookalike(self, path: Path, labels: np.ndarray) -> None:
        start = "".join(map(str, labels[:20]))
        for other in (MNIST, FASHION_MNIST):
            if other.name != self.name and start in other.first_labels:
                raise UserError(
                    f"{path} belongs to {other.title}, not {self.title}: "
                    "the two sets use the same file names.\n"
                    f"Use data={other.name}, or set data.root to another folder."
                )


def _find(folder: Path, name: str) -> Path | None:
    spellings = [s + end for end in ("", ".gz") for s in (name, name.replace("-idx", ".idx"))]
    # Kaggle's copy puts each file in a folder of the same name.
    places = (place / s for place in (folder, folder / name) for s in spellings)
    return next((path for path in places if os.path.isfile(path)), None)


def _read_header(stream: io.BufferedIOBase, path: Path, sample_shape: tuple[int, ...]) -> int:
    """Check the header and return its sample count."""
    dimensions = 1 + len(sample_shape)
    header = stream.read(4 + 4 * dimensions)
    if not bytes([0, 0, 8, dimensions]).startswith(header[:4]):
        kind = "images" if sample_shape else "labels"
        raise bad_file(path, f"is not an IDX file of {kind}: it starts with {header[:4].hex(' ')}")
    if len(header) < 4 + 4 * dimensions:
        raise bad_file(path, "is truncated")
    count, *shape = struct.unpack(f">{dimensions}I", header[4:])
    if tuple(shape) != sample_shape:
        raise bad_file(path, f"holds images of {shape[0]}×{shape[1]} pixels, not 28×28")
    if not 0 < count <= MAX_SAMPLES:
        raise bad_file(path, f"declares {count:,} samples; 1 to {MAX_SAMPLES:,} are allowed")
    return count


def _read_body(stream: io.BufferedIOBase, path: Path, shape: tuple[int, ...]) -> np.ndarray:
    truncated = bad_file(path, f"is truncated: it lacks some of its {shape[0]:,} samples")
    ratio = _BEST_DEFLATE_RATIO if isinstance(stream, gzip.GzipFile) else 1
    if math.prod(shape) > path.stat().st_size * ratio:
        raise truncated
    array = np.empty(shape, np.uint8)
    flat = array.reshape(-1).data
    # In chunks, because gzip makes a copy of all that it is asked for.
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if stream.readinto(chunk) < len(chunk):
            raise truncated
    # Reaching the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise bad_file(path, f"holds more than the {shape[0]:,} samples that it declares")
    return array


MNIST = IdxSet(
    name="mnist",
    title="MNIST",
    classes=tuple("0123456789"),
    folders=("MNIST/raw", "MNIST", "mnist/raw", "mnist"),
    first_labels=("50419213143536172869", "72104149590690159734"),
)
FASHION_MNIST = IdxSet(
    name="fashion_mnist",
    title="Fashion-MNIST",
    classes=(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
    folders=(
        "FashionMNIST/raw",
        "FashionMNIST",
        "Fashion-MNIST",
        "fashion-mnist",
        "fashion_mnist",
        "fashionmnist",
        "fashion",
    ),
    first_labels=("90030272550955791064", "92116146574573412480"),
)

"""CIFAR-10 and CIFAR-100: the binary and Python versions, extracted or in their archives."""

import hashlib
import io
import logging
import os
import pickle
import tarfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from ...general_util.errors import UserError
from .idx import MAX_SAMPLES, Split, bad_file, check_labels, unpacked

log = logging.getLogger("anyrank.data")

# The largest official file, CIFAR-100's training set, has 155 MB.
MAX_FILE_BYTES = 1_000_000_000

_IMAGE_BYTES = 3 * 32 * 32
_IMAGES_AT_ONCE = 256


@dataclass(frozen=True)
class _Batch:
    """One file of samples, on the disk or from an archive."""

    name: str
    shown: str
    size: int
    open: Callable[[], AbstractContextManager[io.BufferedIOBase]]


@dataclass(frozen=True)
class CifarSet:
    name: str
    title: str
    classes: tuple[str, ...]
    binary_folder: str
    python_folder: str
    # A binary record starts with this many labels, of which the last is the fine one.
    label_bytes: int
    label_key: str
    # The Python version's files, the test set last. The binary version's add ".bin".
    # Kept here so that reading need not import torchvision.
    md5: dict[str, str]

    def candidates(self, root: Path) -> Iterator[dict[str, Path | None]]:
        """For each place that may hold the set: the files it needs, and those that it has."""
        stem = self.title.lower()
        parents = ("", self.name, self.name.upper(), stem, self.title)
        bases = [root / parent for parent in (*parents, f"{stem}-binary", f"{stem}-python")]
        for suffix, folder in ((".bin", self.binary_folder), ("", self.python_folder)):
            for base in bases:
                for place in (base / folder, base):
                    yield _present(place, [name + suffix for name in self.md5])
        for base in bases:
            for version in ("binary", "python"):
                yield _present(base, [f"{stem}-{version}.tar.gz"])

    def read(self, paths: list[Path]) -> tuple[Split, Split]:
        if len(paths) == 1:
            batches = self._archive_batches(paths[0])
        else:
            batches = [
                _Batch(p.name, str(p), p.stat().st_size, partial(unpacked, p)) for p in paths
            ]
        return self._read_split(batches[:-1]), self._read_split(batches[-1:])

    def _archive_batches(self, path: Path) -> list[_Batch]:
        log.info("Reading %s. Extract it where it is, and runs will start sooner.", path)
        suffix = ".bin" if "binary" in path.name else ""
        wanted = [name + suffix for name in self.md5]
        found = {}
        try:
            with unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                        shown = f"{member.name} in {path}"
                        _check_size(shown, member.size)
                        opener = partial(io.BytesIO, file.read())
                        found[name] = _Batch(name, shown, member.size, opener)
                # gzip verifies its checksum only at the end.
                while stream.read(1 << 20):
                    pass
        except tarfile.TarError as error:
            raise bad_file(path, f"is not a whole tar archive ({error})") from error
        if missing := [name for name in wanted if name not in found]:
            raise bad_file(path, f"lacks {', '.join(missing)}")
        return [found[name] for name in wanted]

    def _read_split(self, batches: list[_Batch]) -> Split:
        for batch in batches:
            _check_size(batch.shown, batch.size)
        # Slightly too many rows, as the files hold labels too. Rows never written cost no memory.
        room = sum(batch.size // _IMAGE_BYTES for batch in batches)
        if room > MAX_SAMPLES:
            largest = max(batches, key=lambda batch: batch.size)
            raise bad_file(largest.shown, f"takes its split over {MAX_SAMPLES:,} samples")
        images = np.empty((room, 32, 32, 3), np.uint8)
        labels = np.empty(room, np.int64)
        end = 0
        for batch in batches:
            read = self._binary_rows if batch.name.endswith(".bin") else self._pickled_rows
            for rows, row_labels in read(batch):
                check_labels(batch.shown, row_labels, len(self.classes))
                start, end = end, end + len(rows)
                labels[start:end] = row_labels
                planes = rows.reshape(-1, 3, 32, 32)
                # A plane at a time is several times faster than copying a transposed view.
                for channel in range(3):
                    images[start:end, :, :, channel] = planes[:, channel]
        return images[:end], labels[:end]

    def _binary_rows(self, batch: _Batch) -> Iterator[Split]:
        record = self.label_bytes + _IMAGE_BYTES
        with batch.open() as stream:
            for start in range(0, batch.size, record * _IMAGES_AT_ONCE):
                size = min(record * _IMAGES_AT_ONCE, batch.size - start)
                chunk = stream.read(size)
                if size % record or len(chunk) < size:
                    raise bad_file(
                        batch.shown,
                        f"is truncated, or is not {self.title}: its {batch.size:,} bytes "
                        f"are not a whole number of records of {record:,}",
                    )
                rows = np.frombuffer(chunk, np.uint8).reshape(-1, record)
                yield rows[:, self.label_bytes :], rows[:, self.label_bytes - 1]

    def _pickled_rows(self, batch: _Batch) -> Iterator[Split]:
        with batch.open() as stream:
            content = stream.read(batch.size)
        # A pickle can run code. The bytes that are checked must be the very bytes that are loaded.
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != self.md5[batch.name]:
            raise UserError(
                f"{batch.shown} is truncated or altered: its MD5 is not that of the official "
                f"{self.title} file, and no other pickle is loaded.\n"
                "Delete it and run with data.download=true, or use the binary version."
            )
        with warnings.catch_warnings():
            # NumPy deprecates the way in which these files, written by Python 2, spell a dtype.
            warnings.simplefilter("ignore")
            entries = pickle.loads(content, encoding="bytes")
        del content
        entries = {os.fsdecode(key): value for key, value in entries.items()}
        yield entries["data"], np.asarray(entries[self.label_key])


def _present(folder: Path, names: list[str]) -> dict[str, Path | None]:
    return {name: folder / name if os.path.isfile(folder / name) else None for name in names}


def _check_size(shown: str, size: int) -> None:
    if size == 0:
        raise bad_file(shown, "is empty")
    if size > MAX_FILE_BYTES:
        raise bad_file(shown, f"has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")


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
    python_folder="cifar-10-batches-py",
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
    python_folder="cifar-100-python",
    label_bytes=2,
    label_key="fine_labels",
    md5={
        "train": "16019d7e3df5f24257cddd939b257f8d",
        "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    },
)

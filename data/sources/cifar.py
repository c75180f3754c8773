"""CIFAR-10 and CIFAR-100: the binary and Python versions, extracted or in their archives."""

import hashlib
import io
import os
import pickle
import tarfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...general_util.errors import UserError
from .files import Labelled, PublishedSet, bad_file, read_unpacked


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
            files = {
                Path(own.name).name: archive.extractfile(own) for own in archive if own.isfile()
            }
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

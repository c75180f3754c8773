"""What the readers of the published sets share: their description, and reading a file."""

import gzip
import os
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

"""The registry of data sources: each one's reader, and what holds for its data."""

import re
from typing import NamedTuple

from .keys import options_of

PATH_KEYS = ("path", "val_path", "test_path")
URL = re.compile(r"([a-z][a-z\d+]+):(/+)([^?]*)(.*)")
"""Its protocol, slashes, place and query. Path makes s3:/lab/run of s3://lab/run."""
SPELLING_KEYS = ("encoding", "delimiter", "skip_rows", "sheet", "missing", "decimal", "date_format")
"""How a file of rows is written, which may differ from one file to the next."""
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
NO_AUGMENTATION = {"crop_padding": 0, "flip": False}
"""The keys of the built-in augmentation, and the values that switch it off."""


class SourceEntry(NamedTuple):
    name: str
    reader: str
    """Its `Source` in data/, as MODULE:CLASS. Planning a job must not import it."""
    reads_root: bool = False
    is_generated: bool = False  # The config alone decides the samples.
    is_published: bool = False
    is_code: bool = False  # The user's code makes the samples, of any structure and length.
    is_text: bool = False  # Its samples are tokens, which anyrank pads, packs or groups.
    default_val_fraction: float | None = None  # For a training set that comes alone.

    @property
    def is_users(self) -> bool:
        """Such data may be sorted by class, and is read a sample at a time."""
        return not (self.is_generated or self.is_published)

    @property
    def keys(self) -> list[str]:
        """Its own keys under `data`, which its file in conf/data declares."""
        return [key.removeprefix("data.") for key in options_of("data")[self.name]]


_ENTRIES = [
    SourceEntry("synthetic", "images.synthetic:Synthetic", is_generated=True),
    *(
        SourceEntry(name, "images.published:PublishedImages", reads_root=True, is_published=True)
        for name in ("mnist", "fashion_mnist", "cifar10", "cifar100")
    ),
    SourceEntry("image_folder", "images.folder:ImageFolder", True, default_val_fraction=0.1),
    SourceEntry("table", "tables.source:Table", default_val_fraction=0.1),
    SourceEntry("text", "text.source:Text", True, is_text=True, default_val_fraction=0.1),
    SourceEntry("tokens", "text.source:Text", reads_root=True, is_text=True),
    SourceEntry("custom", "custom:CustomDatasets", is_code=True),
]
SOURCES = {entry.name: entry for entry in _ENTRIES}

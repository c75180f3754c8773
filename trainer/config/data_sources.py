"""The registry of data sources: each one's keys, its reader, and what holds for its data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceEntry:
    reader: str
    """Its `Source` in data/, as MODULE:CLASS. Planning a job must not import it."""
    keys: tuple[str, ...]
    """Its own keys under `data`. A key that no source lists here applies to all."""
    reads_root: bool = False
    is_generated: bool = False
    """The config alone decides the samples."""
    is_published: bool = False
    is_code: bool = False
    """The user's code makes the samples, so they may have any structure and length."""
    is_text: bool = False
    """Its samples are tokens, which anyrank pads, packs or groups."""
    default_val_fraction: float | None = None
    """For a training set that comes alone."""

    @property
    def is_users(self) -> bool:
        """Such data may be sorted by class, and is read a sample at a time."""
        return not (self.is_generated or self.is_published)

    @property
    def has_labels(self) -> bool:
        return "target" in self.keys


PATH_KEYS = ("path", "val_path", "test_path")
SPELLING_KEYS = ("encoding", "delimiter", "skip_rows", "sheet", "missing", "decimal", "date_format")
"""How a file of rows is written, which may differ from one file to the next."""
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_TEXT_KEYS = (*PATH_KEYS, "tokenizer", "max_length", "train", "val", "test", "weights")
_LABEL_KEYS = ("target", "group", "time", "stratify", "positive")
_PIXEL_KEYS = ("mean", "std", "crop_padding", "flip")
_IMAGE_FOLDER_KEYS = (
    *_PIXEL_KEYS,
    "image_size",
    "channels",
    "augment",
    "labels",
    "file",
)
_PUBLISHED = SourceEntry(
    "images.published:PublishedImages",
    (*_PIXEL_KEYS, "download", "mirror", "download_timeout_s"),
    reads_root=True,
    is_published=True,
)
SOURCES = {
    "synthetic": SourceEntry(
        "images.synthetic:Synthetic",
        (*_PIXEL_KEYS, "kind", "image_size", "channels", "num_classes"),
        is_generated=True,
    ),
    **dict.fromkeys(("mnist", "fashion_mnist", "cifar10", "cifar100"), _PUBLISHED),
    "image_folder": SourceEntry(
        "images.folder:ImageFolder",
        (*_IMAGE_FOLDER_KEYS, *SPELLING_KEYS, *_LABEL_KEYS),
        reads_root=True,
        default_val_fraction=0.1,
    ),
    "table": SourceEntry(
        "tables.source:Table",
        (*PATH_KEYS, *SPELLING_KEYS, *_LABEL_KEYS, "drop", "categorical", "numeric"),
        default_val_fraction=0.1,
    ),
    "text": SourceEntry(
        "text.source:Text",
        (*_TEXT_KEYS, "encoding", "delimiter", "skip_rows", "sheet", *_LABEL_KEYS, "text", "pack"),
        reads_root=True,
        is_text=True,
        default_val_fraction=0.1,
    ),
    "tokens": SourceEntry(
        "text.source:Text", (*_TEXT_KEYS, "dtype"), reads_root=True, is_text=True
    ),
    "custom": SourceEntry(
        "custom:CustomDatasets",
        ("train", "val", "test", "collate", "num_classes", "weights", "lanes"),
        is_code=True,
    ),
}
NO_AUGMENTATION = {"crop_padding": 0, "flip": False}
"""The keys of the built-in augmentation, and the values that switch it off."""

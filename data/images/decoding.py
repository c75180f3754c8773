"""Finding image files, and decoding them to arrays of one size."""

import math
import os
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from ...general_util import UserError
from ...general_util.distributed.processes import count_cores

_SMALL_PIXELS, _IMAGES_AT_ONCE, _MOST_THREADS = 128 * 128, 256, 32
_copying = threading.Lock()

# Any of these is read under any of the suffixes. Pillow's other formats are left out:
# some, like EPS, run outside programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
}
SUFFIXES = tuple(suffix for suffixes in _FORMATS.values() for suffix in suffixes)


def decode_image(
    source: Path | Image.Image,
    size: int | Sequence[int],
    channels: int,
    crop_ratio: float = 1.0,
    interpolation: str = "bilinear",
) -> np.ndarray:
    """The upright image as uint8 H×W×C: the centre, once it covers `size / crop_ratio`."""
    height, width = (size, size) if isinstance(size, int) else size
    covered = math.floor(height / crop_ratio), math.floor(width / crop_ratio)
    with _opened(source) as file:
        # JPEG can shrink while it decodes. Twice the size needed keeps the quality.
        if (scale := 2 * max(covered) / min(file.size)) <= 0.5:
            file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
        box = _central_box(image := _upright(file, channels), covered, height, width)
        image = image.resize((width, height), Image.Resampling[interpolation.upper()], box)
        return np.array(image).reshape(height, width, channels)


def decode_whole(path: Path, most_pixels: int, channels: int) -> np.ndarray:
    """All of the upright image as uint8 H×W×C, scaled down if it has more pixels than that."""
    with _opened(path) as file:
        scale = math.sqrt(most_pixels / (file.width * file.height))
        file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
        image = _upright(file, channels)
        scale = min(math.sqrt(most_pixels / (image.width * image.height)), 1)
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BICUBIC)))


def open_picture(source: Path | Image.Image, size: int | None, channels: int) -> Image.Image:
    """The upright image for a user's transform: whole, or fitted to a square of `size`."""
    if size:
        return as_picture(decode_image(source, size, channels))
    with _opened(source) as file:
        return _upright(file, channels).copy()


def on_all_cores(decode: Callable[[Any], Any], sources: Sequence[Any]) -> Iterator[Any]:
    """`map`, a few at a time. Pillow leaves the interpreter lock, which pays for larger images."""
    is_large = len(sources) > 1 and math.prod(image_size(sources[0])) > _SMALL_PIXELS
    with ThreadPoolExecutor(min(count_cores()[0], _MOST_THREADS)) as pool:
        for start in range(0, len(sources), _IMAGES_AT_ONCE):
            yield from (pool.map if is_large else map)(
                decode, sources[start : start + _IMAGES_AT_ONCE]
            )


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def image_size(source: Path | Image.Image) -> tuple[int, int]:
    """The width and the height in its header."""
    with _opened(source) as file:
        return file.size


def list_images(folder: Path) -> list[Path]:
    """The images at any depth, in an order that no locale or file system changes."""
    # A link back to a parent would bring in the other classes' images.
    real = Path(os.path.realpath(folder))
    seen = {real, *real.parents, *(Path(os.path.realpath(p)) for p in folder.absolute().parents)}

    def walk(parent: Path) -> Iterator[Path]:
        folders, images = list_folder(parent)
        yield from images
        for child in folders:
            if (target := Path(os.path.realpath(child))) not in seen:
                seen.add(target)
                yield from walk(child)

    return list(walk(folder))


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible folders and the images directly in `folder`, each sorted."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: (normal_name(entry.name), entry.name))
    except OSError as error:
        raise UserError(
            f"The folder {folder} cannot be read: {error.strerror}.\n"
            "Check the path and its permissions."
        ) from error
    folders, images = [], []
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if os.path.isdir(entry) if (link := entry.is_symlink()) else entry.is_dir():
            folders.append(folder / entry.name)
        # A dangling link is kept, so that reading names it and no sample goes missing unseen.
        elif entry.name.lower().endswith(SUFFIXES) and (link or entry.is_file()):
            images.append(folder / entry.name)
    return folders, images


def normal_name(name: str) -> str:
    """macOS and Linux may spell one accented name in two ways."""
    return unicodedata.normalize("NFC", name)


@contextmanager
def naming_image(source: object) -> Iterator[None]:
    """Whatever fails within this is a fault of that image."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many types for damaged files, even SyntaxError.
        raise UserError(
            f"The image {source} cannot be read ({error}).\nReplace it or remove it."
        ) from error


@contextmanager
def _opened(source: Path | Image.Image) -> Iterator[Image.Image]:
    """The caller's is left as it is. A JPEG that is only opened gives the pixels of its file."""
    if isinstance(source, JpegImageFile) and source.tile and os.path.isfile(source.filename):
        source = source if source.tell() else Path(os.fsdecode(source.filename))
    with naming_image(source):
        if isinstance(source, Image.Image):
            with _copying:  # That loads it, and a list may hold one image twice.
                source = source.copy()
            yield source
        else:
            with Image.open(source, formats=tuple(_FORMATS)) as file:
                yield file


def _upright(image: Image.Image, channels: int) -> Image.Image:
    """With eight bits per channel, and white behind whatever is transparent."""
    image.load()
    with suppress(Exception):  # Damaged metadata does not spoil the picture.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow would clip at 255, which turns nearly all of a 16-bit picture white.
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 1 if image.mode == "F" else 65535
    if values.min() < -0.5 or values.max() > white + 0.5:
        raise ValueError(f"its values are not between 0 and {white}")
    grey = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _central_box(
    image: Image.Image, covered: tuple[int, int], height: int, width: int
) -> tuple[float, float, float, float]:
    """What torchvision's Resize to `covered` and then CenterCrop keep of the image."""
    rows = max(covered[0], image.height * covered[1] // image.width)
    columns = max(covered[1], image.width * covered[0] // image.height)
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    start = left * image.width / columns, top * image.height / rows
    end = (left + width) * image.width / columns, (top + height) * image.height / rows
    return *start, *end


@dataclass(frozen=True)
class LabelledImages:
    """A map-style dataset of (image, label). An image is decoded when it is asked for."""

    sources: Any
    """Paths, or N×H×W×C pixels."""
    labels: np.ndarray
    decode: Callable[[Any], Any] = as_picture

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        label = self.labels[index]  # A class's number, or several labels or amounts.
        return self.decode(self.sources[index]), label if label.ndim else label.item()

"""A finished run's frozen weights are stored once, in its final weights. Imports no torch.

Each file in checkpoints/frozen/ is cut down to its header, which says what to take from
model.safetensors to get the file back. So its checksum in the manifests still holds.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...general_util import file_sha256, replacing
from .run_folder import CHECKPOINTS, FROZEN, WEIGHTS

# A smaller share is not worth making the checkpoints depend on the final weights.
_MIN_SHARE = 0.6


def is_shortened(path: Path) -> bool:
    with path.open("rb") as file:
        size = 8 + int.from_bytes(file.read(8), "little")
    return path.parent.name == FROZEN and path.stat().st_size == size


def whole_content(path: Path) -> bytes:
    """That of a frozen file, put together from its header and the run's final weights."""
    weights = path.parents[2] / WEIGHTS
    (header, wanted), (final_header, stored) = _header_of(path), _header_of(weights)
    pieces = [header]
    with weights.open("rb") as file:
        for key in sorted(wanted, key=lambda key: wanted[key]["data_offsets"]):
            start, end = stored.get(key.removeprefix("model/"), {}).get("data_offsets", (0, 0))
            file.seek(len(final_header) + start)
            pieces.append(file.read(end - start))
    return b"".join(pieces)


def checksum_of(path: Path) -> str:
    """Of any file of a checkpoint, as it was written."""
    is_whole = not is_shortened(path)
    return file_sha256(path) if is_whole else hashlib.sha256(whole_content(path)).hexdigest()


def shorten(run: Path) -> None:
    """For a finished run. A file stays whole unless the final weights give it back exactly."""
    with suppress(OSError, ValueError):  # It only saves room.
        size = sum(path.stat().st_size for path in _files_of(run))
        if size >= _MIN_SHARE * (run / WEIGHTS).stat().st_size:
            _rewrite(_files_of(run), lambda path: _header_of(path)[0])


def lengthen(run: Path) -> None:
    """For a run that goes on. Its next final weights may differ, as a frozen teacher's do."""
    with suppress(FileNotFoundError, ValueError):  # Whoever opens such a checkpoint reports it.
        _rewrite(filter(is_shortened, _files_of(run)), whole_content)


def _files_of(run: Path) -> list[Path]:
    return list((run / CHECKPOINTS / FROZEN).glob("[!.]*.safetensors"))


def _rewrite(paths: Iterable[Path], content_of: Callable[[Path], bytes]) -> None:
    for path in paths:
        if hashlib.sha256(whole_content(path)).hexdigest().startswith(path.stem):
            with replacing(path) as scratch:
                scratch.write_bytes(content_of(path))


def _header_of(path: Path) -> tuple[bytes, dict[str, Any]]:
    """A safetensors file's bytes before its tensors, and the tensors' entries in them."""
    with path.open("rb") as file:
        size = file.read(8)
        text = file.read(min(int.from_bytes(size, "little"), path.stat().st_size))
    entries = json.loads(text)
    entries.pop("__metadata__", None)
    return size + text, entries

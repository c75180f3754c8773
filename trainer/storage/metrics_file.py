"""Appending to metrics.jsonl."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ...general_util.errors import RunError
from ...general_util.logger import get_child_logger
from .run_folder import METRICS

log = get_child_logger("train")


class MetricsFile:
    def __init__(self, folder: Path, size: int) -> None:
        """Drops what lies beyond `size` bytes, since training is about to write it again."""
        self._file = (folder / METRICS).open("a+b", buffering=0)
        if (found := os.fstat(self._file.fileno()).st_size) < size:
            log.warning(
                f"{METRICS} has {found:,} bytes, and had {size:,} at the checkpoint. The lines "
                "that it has lost stay missing."
            )
            self._file.seek(0)
            size = self._file.read().rfind(b"\n") + 1
        self._file.truncate(size)
        self.size = size

    def append(self, line: dict[str, Any]) -> None:
        encoded = json.dumps({key: finite_or_none(line[key]) for key in line}).encode() + b"\n"
        try:
            rest = encoded
            while rest:  # A write that is cut short does not say why, but the next one does.
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise RunError(f"cannot write {self._file.name}: {error}\nMake room.") from error
        self.size += len(encoded)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None

"""Imported by a run, it makes the first file of a checkpoint arrive in 60 pieces over 12 s."""

import io
import time
from pathlib import Path

_open = Path.open


class _Trickling(io.FileIO):
    def read(self, _size):
        time.sleep(0.2)
        return super().read(Path(self.name).stat().st_size // 60 + 1)


def _slowly(path, *args, **options):
    if args == ("rb",) and path.name.startswith("tensors-") and not Path("was_slow").exists():
        Path("was_slow").touch()
        return _Trickling(path)
    return _open(path, *args, **options)


Path.open = _slowly

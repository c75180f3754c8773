"""Showing the output of jobs that run side by side: whole lines, each with its job's number."""

import re
import shutil
import sys
from pathlib import Path
from typing import BinaryIO, TextIO

_TRAINING_LINE = re.compile(r"epoch \d+  step (\d+)/(\d+)  train/")
_WIPE = "\r\x1b[K"
_CHUNK_BYTES = 2**20


class JobOutput:
    """Jobs write to files and not to pipes, so they neither wait for the sweep nor fail with it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_terminal = folder, sys.stdout.isatty()
        self._files: dict[int, list[tuple[BinaryIO, TextIO]]] = {}
        self._percent: dict[int, int] = {}
        self._footer = ""

    def open(self, number: int) -> tuple[Path, Path]:
        """The files for a job's standard output and error."""
        out, err = self._folder / f"{number}.out", self._folder / f"{number}.err"
        self._files[number] = [(out.open("w+b"), sys.stdout), (err.open("w+b"), sys.stderr)]
        return out, err

    def relay(self) -> None:
        for number in self._files:
            self._relay(number, is_last=False)
        self._show_footer("  ".join(f"[{n}] {done}%" for n, done in sorted(self._percent.items())))

    def close(self, number: int) -> None:
        while self._relay(number, is_last=True):
            pass
        for file, _ in self._files.pop(number):
            file.close()
            Path(file.name).unlink(missing_ok=True)
        self._percent.pop(number, None)
        self._show_footer("")

    def say(self, line: str, stream: TextIO | None = None) -> None:
        self._show_footer("")
        print(line, file=stream or sys.stdout, flush=True)

    def _relay(self, number: int, is_last: bool) -> bool:
        """Whether there was anything to read."""
        has_read = False
        for file, stream in self._files[number]:
            start, new = file.tell(), file.read(_CHUNK_BYTES)
            has_read |= bool(new)
            whole = new.rfind(b"\n") + 1
            if len(new) == _CHUNK_BYTES:
                new = new[:whole] or new
            elif not is_last:
                new = new[:whole]
            file.seek(start + len(new))
            for line in new.decode(errors="replace").split("\n"):
                # Of a progress bar, only its last state is left.
                if not (line := line.rstrip("\r").rpartition("\r")[2]):
                    continue
                if self._is_terminal and (steps := _TRAINING_LINE.match(line)):
                    self._percent[number] = 100 * int(steps[1]) // max(int(steps[2]), 1)
                else:
                    self.say(f"[{number}] {line}", stream)
        return has_read

    def _show_footer(self, footer: str) -> None:
        if footer != self._footer:
            self._footer = footer
            print(_WIPE + footer[: shutil.get_terminal_size().columns - 1], end="", flush=True)

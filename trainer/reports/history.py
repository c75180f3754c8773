"""Reading metrics.jsonl in bounded memory, however long it is. Its lines are in order of step."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from ..storage.run_folder import METRICS

Line = dict[str, Any]

_MAX_LINE_BYTES = 2**18
_WINDOWS = 1000
_BLOCK_BYTES = 1024
_SPEED = re.compile(rb', "(?:samples|tokens)_per_s": [^,}]*')


def history_bytes(folder: Path) -> int:
    """0 if there is no file to read. Opening a pipe of that name would wait for ever."""
    path = folder / METRICS
    return os.path.getsize(path) if os.path.isfile(path) else 0


def all_lines(folder: Path, containing: bytes = b"", start: int = 0) -> Iterator[Line]:
    if size := history_bytes(folder):
        with (folder / METRICS).open("rb") as file:
            yield from _lines(file, start, size, containing)


def sampled_lines(folder: Path, budget: int) -> Iterator[Line]:
    """The lines in `budget` bytes: all if they fit, else evenly spaced stretches and both ends."""
    size = history_bytes(folder)
    if size <= budget:
        yield from all_lines(folder)
        return
    width = max(budget // _WINDOWS, 4 * _BLOCK_BYTES)
    windows = max(budget // width, 2)
    with (folder / METRICS).open("rb", buffering=_BLOCK_BYTES) as file:
        for index in range(windows):
            start = max(size - width, 0) * index // (windows - 1)
            yield from _lines(file, start, start + width)


def last_lines(folder: Path) -> list[Line]:
    if not (size := history_bytes(folder)):
        return []
    with (folder / METRICS).open("rb") as file:
        return list(_lines(file, max(size - 8 * _BLOCK_BYTES, 0), size))


def lines_at(folder: Path, steps: Iterable[int]) -> Iterator[Line]:
    """The lines of these steps, each found by bisection."""
    if not (size := history_bytes(folder)):
        return
    with (folder / METRICS).open("rb", buffering=_BLOCK_BYTES) as file:
        for step in steps:
            yield from _lines_of_step(file, size, step)


def near_first_difference(a: Path, b: Path) -> tuple[int, int]:
    """The place in each log of the last training line but one that they share, speeds aside.

    Comparing text is many times quicker than parsing it.
    """
    earlier = latest = (0, 0)
    if history_bytes(a) and history_bytes(b):
        with (a / METRICS).open("rb") as file_a, (b / METRICS).open("rb") as file_b:
            at_a = at_b = 0
            while (ours := file_a.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                theirs = file_b.readline(_MAX_LINE_BYTES)
                if _SPEED.sub(b"", ours) != _SPEED.sub(b"", theirs):
                    break
                if b'"train/loss"' in ours:
                    earlier, latest = latest, (at_a, at_b)
                at_a, at_b = at_a + len(ours), at_b + len(theirs)
    return earlier


def _lines_of_step(file: BinaryIO, size: int, step: int) -> Iterator[Line]:
    low, high = 0, size
    while high - low > _BLOCK_BYTES:
        middle = (low + high) // 2
        line = next(_lines(file, middle, min(middle + _MAX_LINE_BYTES, high)), None)
        low, high = (middle, high) if line and line["step"] < step else (low, middle)
    following = _lines(file, low, min(high + 2 * _MAX_LINE_BYTES, size))
    from_step = dropwhile(lambda line: line["step"] < step, following)
    return takewhile(lambda line: line["step"] == step, from_step)


def _lines(file: BinaryIO, start: int, end: int, containing: bytes = b"") -> Iterator[Line]:
    """The sound lines that begin in this range of bytes. Torn and overlong ones are left out."""
    position = file.seek(max(start - 1, 0))
    is_at_start = start == 0
    while position < end:
        limit = _MAX_LINE_BYTES if is_at_start else min(_MAX_LINE_BYTES, end - position)
        if not (text := file.readline(limit)):
            return
        position += len(text)
        is_wanted, is_at_start = is_at_start and containing in text, text.endswith(b"\n")
        if not is_wanted or b'"step"' not in text:
            continue
        try:
            line = json.loads(text.decode())
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict) and type(line.get("step")) in (int, float):
            yield line

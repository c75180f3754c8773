"""What has been sent to a tracker, so that a resumed run neither skips nor repeats a value."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from .trackers import Row

# A speed is never the same twice, which is no reason to send its step again.
_TIMINGS = ("samples_per_s", "tokens_per_s")


class Ledger:
    """A file with one line for each row that was sent."""

    def __init__(self, path: Path, rows_stored: int | None, start_step: int) -> None:
        """Forgets the rows beyond `rows_stored`, which the client lost before it stored them."""
        self.rows = 0
        # Everything before this step has arrived. From it on, the values are remembered.
        self._complete_before = 0
        self._values: dict[int, dict[str, float | str]] = {}
        self._file = path.open("a+b")
        self._file.seek(0)
        size = 0
        for text in islice(self._file, rows_stored):
            try:
                step, values = json.loads(text if text.endswith(b"\n") else b"")
            except (ValueError, TypeError):
                break
            size, self.rows = size + len(text), self.rows + 1
            if self._complete_before < step <= start_step:
                self._values.pop(self._complete_before, None)
                self._complete_before = step
            if step >= self._complete_before:
                self._values.setdefault(step, {}).update(values)
        self._file.truncate(size)
        # The tracker may be ahead, if a kill came between sending a row and noting it.
        missing = max((rows_stored or 0) - self.rows, 0)
        self.add(Row(-1, {}, 0) for _ in range(missing))

    def unsent(self, row: Row) -> Row | None:
        """The part of the row that the tracker lacks, or has another value of."""
        if row.step < self._complete_before:
            return None
        sent = self._values.get(row.step, {})
        values = {
            name: value
            for name, value in row.values.items()
            # As text, NaN equals NaN.
            if name not in sent or (repr(sent[name]) != repr(value) and name not in _TIMINGS)
        }
        return Row(row.step, values, row.time) if values else None

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._file.write(json.dumps([row.step, row.values]).encode() + b"\n")
            self.rows += 1
        self._file.flush()

    def close(self) -> None:
        self._file.close()

"""The process that passes a run's metrics to a tracker, and tries again while that is down.

Its input is a file that grows: a line of JSON for the Request, one for each Row, and one for the
final status. Its output is messages for the run's log.

A connection is one run in a tracker, and any call of it may fail or hang. `address` says where the
user finds the run, and `rows_stored` how many of the rows sent so far the tracker has.
"""

import heapq
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import BinaryIO, TextIO, cast

from filelock import FileLock

from ...general_util.distributed.processes import STOP_SIGNALS
from ...general_util.logger import RedactedStream
from ...general_util.redaction import redacted
from ..config.secrets import hidden
from ..runs.metrics import pictures_in
from .history import all_lines
from .mlflow import MLflowConnection
from .trackers import Request, Row, kill_family, recorded_status
from .wandb import WandbConnection

_POLL_S = 0.2
_MAX_RETRY_WAIT_S = 60
_MAX_BATCH_ROWS = 200
# A speed is never the same twice, which is no reason to send its step again.
_SPEEDS = ("samples_per_s", "tokens_per_s")


def main() -> None:
    # SLURM signals every process of a job. The run saves first, and then closes its loggers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sender = Sender(Request(*json.loads(sys.stdin.buffer.readline())), messages=os.dup(1))
    os.dup2(2, 1)  # What the client prints goes to its log file.
    hidden(sender.request.options)  # The client's errors may quote the password in its address.
    sys.stdout = sys.stderr = cast(TextIO, RedactedStream(sys.stderr))
    threading.Thread(target=sender.end_after_trainer, daemon=True).start()
    if not sender.run():
        sys.stderr.flush()
        kill_family(os.getpid())  # A client's exit handlers would wait for the server again.


class Sender:
    def __init__(self, request: Request, messages: int) -> None:
        self.request, self._messages, self._first_row_at = (
            request,
            messages,
            sys.stdin.buffer.tell(),
        )
        self._levels_said: set[str] = set()
        self._status: str | None = None

    def run(self) -> bool:
        """Whether all was sent. After a failure it starts over; the ledger says what is left."""
        wait_s = 1
        while True:
            is_last_try = self._has_ended()
            try:
                # The sender of a killed attempt may still be finishing.
                with FileLock(self.request.folder / "sender.lock"):
                    self._send_all()
                return True
            except Exception as error:
                traceback.print_exc()
                reason = " ".join(redacted(f"{type(error).__name__}: {error}").split())[:400]
                self._say("warning", f"cannot send metrics, but training goes on. {reason}")
            if is_last_try:
                return False
            retry_at, wait_s = time.monotonic() + wait_s, min(2 * wait_s, _MAX_RETRY_WAIT_S)
            while time.monotonic() < retry_at and not self._has_ended():
                time.sleep(_POLL_S)

    def end_after_trainer(self) -> None:
        """A trainer that was killed cannot end a sender that hangs."""
        while os.getppid() == self.request.trainer_pid:
            time.sleep(_POLL_S)
        time.sleep(self.request.close_timeout_s)
        kill_family(os.getpid())

    def _send_all(self) -> None:
        request = self.request
        tracker = WandbConnection(request) if request.kind == "wandb" else MLflowConnection(request)
        self._say("info", f"logging to {tracker.address}")
        with (request.folder / f"sent-{tracker.run_id}.jsonl").open("a+b") as file:
            ledger = Ledger(file, tracker.rows_stored, request.start_step)
            for batch in self._batches():
                if rows := list(filter(None, map(ledger.unsent, batch))):
                    tracker.send(rows, ledger.rows)
                    ledger.add(rows)
        tracker.finish(self._status or recorded_status(request.folder.parent) or "interrupted")

    def _batches(self) -> Iterator[list[Row]]:
        earlier = self._earlier_rows()
        while batch := list(islice(earlier, _MAX_BATCH_ROWS)):
            yield batch
        sys.stdin.buffer.seek(self._first_row_at)
        while True:
            has_ended = self._has_ended()
            yield (batch := list(islice(self._waiting_rows(), _MAX_BATCH_ROWS)))
            if len(batch) < _MAX_BATCH_ROWS:
                if has_ended:
                    return
                time.sleep(_POLL_S)

    def _earlier_rows(self) -> Iterator[Row]:
        """What was logged before this attempt: by a killed one, or by a fork's parent."""

        def logged() -> Iterator[Row]:
            for line in all_lines(run_dir):
                line.pop("epoch", None)
                with suppress(ValueError, TypeError):
                    yield Row.of_metrics(line.pop("step"), line)

        run_dir, start = self.request.folder.parent, self.request.start_step
        drawn = map(Row.of_picture, pictures_in(run_dir))
        rows = heapq.merge(logged(), drawn, key=lambda row: row.step) if start else ()
        return takewhile(lambda row: row.step <= start, rows)

    def _waiting_rows(self) -> Iterator[Row]:
        while (text := sys.stdin.buffer.readline()).endswith(b"\n"):
            if isinstance(message := json.loads(text), str):
                self._status = message
            else:
                yield Row(*message)
        sys.stdin.buffer.seek(-len(text), os.SEEK_CUR)  # That line is still being written.

    def _has_ended(self) -> bool:
        """Whether the run has died, or has written its status: the only line that is a string."""
        has_status = os.pread(0, 2, os.fstat(0).st_size - 2) == b'"\n'
        return has_status or os.getppid() != self.request.trainer_pid

    def _say(self, level: str, text: str) -> None:
        """Once for each level, so that a long outage does not fill the run's log."""
        if level not in self._levels_said:
            self._levels_said.add(level)
            with suppress(OSError):
                os.write(self._messages, f"{level} {text}\n".encode(errors="replace"))


class Ledger:
    """A line for each row that was sent, so that resuming neither skips nor repeats a value."""

    def __init__(self, file: BinaryIO, rows_stored: int | None, start_step: int) -> None:
        """Forgets the rows beyond `rows_stored`, which the client lost. None: it lost none."""
        self._file, self.rows = file, 0
        # Everything before this step has arrived. From it on, the values are remembered.
        self._complete_before = 0
        self._values: dict[int, dict[str, float | str]] = {}
        size = file.seek(0)
        for text in islice(file, rows_stored):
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
        file.truncate(size)
        # The tracker may be ahead, if a kill came between sending a row and noting it.
        self.add(Row(-1, {}, 0) for _ in range((rows_stored or 0) - self.rows))

    def unsent(self, row: Row) -> Row | None:
        """The part of the row that the tracker lacks, or has another value of."""
        sent = self._values.get(row.step, {})
        values = {
            name: value
            for name, value in row.values.items()
            # As text, NaN equals NaN.
            if name not in sent or (repr(sent[name]) != repr(value) and name not in _SPEEDS)
        }
        return row._replace(values=values) if values and row.step >= self._complete_before else None

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._file.write(json.dumps([row.step, row.values]).encode() + b"\n")
            self.rows += 1
        self._file.flush()

"""The process that passes a run's metrics to a tracker, and tries again while that is down.

It reads a Request, rows and a final status from its input, a file that grows. Its output is
messages for the run's log.
"""

import heapq
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import NoReturn, TextIO, cast

from filelock import FileLock

from ...general_util.distributed.processes import STOP_SIGNALS
from ...general_util.logger import RedactedStream
from ...general_util.redaction import redacted
from ..config.secrets import hidden
from ..runs.metrics import pictures_in
from ..runs.run_folder import METRICS
from .mlflow import MLflowConnection
from .tracker_ledger import Ledger
from .trackers import Connection, Request, Row, kill_family, recorded_status, row_of
from .wandb import WandbConnection

_CONNECTIONS: dict[str, Callable[[Request], Connection]] = {
    "wandb": WandbConnection,
    "mlflow": MLflowConnection,
}
_POLL_S = 0.2
_MAX_RETRY_WAIT_S = 60
_MAX_BATCH_ROWS = 200


class Sender:
    def __init__(self, request: Request, messages: int, input_position: int) -> None:
        self._request, self._messages, self._first_position = request, messages, input_position
        self._said: set[str] = set()
        self._status: str | None = None

    def run(self) -> int:
        """After a failure it starts over, and the ledger says what is left to send."""
        wait_s = 1
        while True:
            is_last_try = self._has_ended()
            try:
                # The sender of a killed attempt may still be finishing.
                with FileLock(self._request.folder / "sender.lock"):
                    self._send_all(_CONNECTIONS[self._request.kind](self._request))
                return 0
            except Exception as error:
                traceback.print_exc()
                reason = " ".join(redacted(f"{type(error).__name__}: {error}").split())[:400]
                self._say("warning", f"cannot send metrics, but training goes on. {reason}")
            if is_last_try:
                return 1
            retry_at, wait_s = time.monotonic() + wait_s, min(2 * wait_s, _MAX_RETRY_WAIT_S)
            while time.monotonic() < retry_at and not self._has_ended():
                time.sleep(_POLL_S)

    def _send_all(self, connection: Connection) -> None:
        self._say("info", f"logging to {connection.address}")
        path = self._request.folder / f"sent-{connection.run_id}.jsonl"
        with closing(Ledger(path, connection.rows_stored, self._request.start_step)) as ledger:
            for batch in self._batches():
                if rows := list(filter(None, map(ledger.unsent, batch))):
                    connection.send(rows, ledger.rows)
                    ledger.add(rows)
        stopped = recorded_status(self._request.folder.parent) or "interrupted"
        connection.finish(self._status or stopped)

    def _batches(self) -> Iterator[list[Row]]:
        start = self._request.start_step
        pictures = pictures_in(self._request.folder.parent) if start else []
        drawn = [row_of(picture) for picture in pictures if picture.step <= start]
        earlier = iter(heapq.merge(self._earlier_rows(), drawn, key=lambda row: row.step))
        while batch := list(islice(earlier, _MAX_BATCH_ROWS)):
            yield batch
        sys.stdin.buffer.seek(self._first_position)
        while True:
            has_ended = self._has_ended()
            batch = list(islice(self._waiting_rows(), _MAX_BATCH_ROWS))
            yield batch
            if len(batch) < _MAX_BATCH_ROWS:
                if has_ended:
                    return
                time.sleep(_POLL_S)

    def _earlier_rows(self) -> Iterator[Row]:
        """What was logged before this attempt: by a killed one, or by a fork's parent."""
        path = self._request.folder.parent / METRICS
        if not self._request.start_step or not path.is_file():
            return
        with path.open("rb") as file:
            for text in file:
                with suppress(ValueError, KeyError, TypeError, AttributeError):
                    line = json.loads(text)
                    if (step := line.pop("step")) > self._request.start_step:
                        return
                    line.pop("epoch", None)
                    values = {name: math.nan if v is None else float(v) for name, v in line.items()}
                    yield Row(step, {**values}, time.time())

    def _waiting_rows(self) -> Iterator[Row]:
        while message := _next_message():
            if "status" in message:
                self._status = message["status"]
            else:
                yield Row(**message)

    def _has_ended(self) -> bool:
        """Whether the run has written its final status, or has died."""
        size = os.fstat(0).st_size
        tail = os.pread(0, 40, max(size - 40, 0))
        has_status = b'\n{"status"' in tail and tail.endswith(b"\n")
        return has_status or os.getppid() != self._request.trainer_pid

    def _say(self, level: str, text: str) -> None:
        """Once for each level, so that a long outage does not fill the run's log."""
        if level not in self._said:
            self._said.add(level)
            with suppress(OSError):
                os.write(self._messages, f"{level} {text}\n".encode(errors="replace"))


def _next_message() -> dict | None:
    text = sys.stdin.buffer.readline()
    if text.endswith(b"\n"):
        return json.loads(text)
    sys.stdin.buffer.seek(-len(text), os.SEEK_CUR)
    return None


def _end_after_trainer(request: Request) -> None:
    """A trainer that was killed cannot end a sender that hangs."""
    while os.getppid() == request.trainer_pid:
        time.sleep(_POLL_S)
    time.sleep(request.close_timeout_s)
    kill_family(os.getpid())


def main() -> NoReturn:
    # SLURM signals every process of a job. The run saves first, and then closes its loggers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    messages = os.dup(1)
    os.dup2(2, 1)  # What the client prints goes to its log file.
    request = Request(**json.loads(sys.stdin.buffer.readline()))
    hidden(request.options)  # The client's errors may quote the password in its address.
    sys.stdout = sys.stderr = cast(TextIO, RedactedStream(sys.stderr))
    threading.Thread(target=_end_after_trainer, args=[request], daemon=True).start()
    if Sender(request, messages, sys.stdin.buffer.tell()).run():
        sys.stderr.flush()
        kill_family(os.getpid())  # A client's exit handlers would wait for the server again.
    sys.exit(0)

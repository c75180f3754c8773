"""The lease that lets one live run write to a prefix. Imports no torch.

Leases are numbered files in .lease/, and the highest counts. A run takes the next number by a write
that fails if the file exists, which is the one condition that all stores offer, and then keeps
rewriting its file. A lease has lapsed when a newcomer has seen it unchanged for its whole length,
so the machines' clocks need not agree.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...general_util import RunError, UserError, log
from .bucket import Bucket, url_of

LEASES = ".lease"
_HELD, _ENDING, _FREE = b"held", b"ending", b"free"
_SHOWN_AS_LIVE_S = 120


class Lease:
    def __init__(self, bucket: Bucket, seconds: float, is_ending: Callable[[], bool]) -> None:
        """A newcomer waits for a holder that `is_ending`, and is refused by any other."""
        self._fs, self._url, self._folder = bucket.fs, bucket.url, f"{bucket.root}/{LEASES}"
        self._seconds, self._is_ending = seconds, is_ending
        self._number, self._renewed_at, self._is_lost = 0, 0.0, False

    @contextmanager
    def held(self) -> Iterator[None]:
        earlier, done = self._take(), threading.Event()
        self._renew()
        renewing = threading.Thread(target=self._keep_renewing, args=[done], daemon=True)
        renewing.start()
        try:
            # A holder that renewed at the last moment may write until it notices.
            if earlier != _FREE and self._fs.cat_file(self._place(self._number - 1)) != earlier:
                time.sleep(self._seconds)
            with suppress(OSError):  # A bucket may forbid deleting.
                for number in self._numbers()[:-1]:
                    self._fs.rm_file(self._place(number))
            yield
        finally:
            done.set()
            with suppress(Exception):  # It lapses anyway.
                self.check()
                renewing.join()
                self._fs.pipe_file(self._place(self._number), _FREE)

    def check(self) -> None:
        """Before each write. Half of the lease is left for that write to arrive."""
        if self._is_lost:
            raise RunError(
                f"another run has taken over {self._url}, so this one no longer writes there.\n"
                "To keep what this one has done since, give it another remote."
            )
        # The monotonic clock would stand still while the machine is suspended.
        if abs(time.time() - self._renewed_at) > self._seconds / 2:
            raise ConnectionError("the store does not answer")

    def _take(self) -> bytes:
        """Returns what the lease before said."""
        seen, since = None, time.monotonic()
        while not self._is_ending():
            self._number = max(self._numbers(), default=0) + 1
            text = self._fs.cat_file(self._place(self._number - 1)) if self._number > 1 else _FREE
            if seen is None and text != _FREE:
                log.info(f"Waiting for the lease on {self._url}")
            elif text != seen and text.startswith(_HELD):
                raise UserError(
                    f"another run is using {self._url}.\nStop it first, or choose another remote."
                )
            seen, since = text, since if text == seen else time.monotonic()
            if (text == _FREE or time.monotonic() - since > self._seconds) and self._create():
                if self._create():
                    raise UserError(
                        f"the store of {self._url} ignores conditional writes, so two runs could "
                        "overwrite each other.\nUpgrade it, or choose another."
                    )
                return text
            time.sleep(self._seconds / 30)
        raise RunError("the run has ended.")

    def _create(self) -> bool:
        """False if the file is there."""
        place = self._place(self._number)
        try:
            if self._fs.async_impl:
                self._fs.pipe_file(place, self._text(), mode="create")
            else:
                self._fs.makedirs(self._folder, exist_ok=True)
                with self._fs.open(place, "xb") as file:
                    file.write(self._text())
        except OSError:
            if not self._fs.exists(place):
                raise
            return False
        return True

    def _keep_renewing(self, done: threading.Event) -> None:
        while not (done.wait(self._seconds / 6) or self._is_lost):
            with suppress(Exception):  # The uploads report an outage.
                self._renew()

    def _renew(self) -> None:
        began = time.time()
        self._fs.pipe_file(self._place(self._number), self._text())
        self._is_lost, self._renewed_at = max(self._numbers()) > self._number, began

    def _text(self) -> bytes:
        state = _ENDING if self._is_ending() else _HELD
        return b"%s %d %s" % (state, time.time(), os.urandom(8).hex().encode())

    def _numbers(self) -> list[int]:
        names = map(os.path.basename, self._fs.find(self._folder))
        return sorted(map(int, filter(str.isdecimal, names)))

    def _place(self, number: int) -> str:
        return f"{self._folder}/{number}"


def is_leased(fetched: Path) -> bool:
    """Whether a fetched run, or its sweep, is live. Only for show, since it trusts the clocks."""
    folders = filter(url_of, (fetched, fetched.parent))
    leases = [path.read_bytes().split() for f in folders for path in f.glob(f"{LEASES}/[0-9]*")]
    return any(time.time() - int(words[1]) < _SHOWN_AS_LIVE_S for words in leases if words[1:])

"""`remote=URL`: the process that restores a folder from its bucket, and then uploads it.

It is a process so that the loop never waits for it, and so that no forked loader inherits its
client. When its run dies, it tries one last upload, frees the lease and ends.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ...general_util.distributed.processes import STOP_SIGNALS, exit_now
from ...general_util.errors import RunError, UserError
from ...general_util.files import json_sha256
from ...general_util.logger import get_child_logger
from ..config.job import Job, safe_name
from ..runs.bucket import Bucket, explaining, url_of
from ..runs.lease import Lease
from ..runs.mirroring import Uploader, check_prefix, restore
from ..runs.run_folder import MIRROR
from .ranks import PACKAGE_PARENT

log = get_child_logger("remote")
LEASE_S = 30.0
PATIENCE_S = 120.0
"""At the end, how long an upload may go without progress."""
_POLL_S = 0.25


def working_copy_of(remote: str) -> Path:
    """Without a run_dir. It has no date, so that the same command finds it again."""
    url = url_of(remote) or remote
    return Path.cwd() / "outputs" / f"{safe_name(url.rpartition('/')[2])}_{json_sha256(url)[:6]}"


class Mirror:
    """The run's end of it. The process answers when the folder is restored, and when it ends."""

    def __init__(self, remote: str, folder: Path, job: Job | None = None) -> None:
        """Without a `job`, the folder is a sweep's."""
        if not (url := url_of(remote)):
            raise UserError(
                f"remote={remote} is no URL.\nWrite s3://BUCKET/NAME, or file:///FOLDER for a disk."
            )
        self.url, self._answers = url, 0
        self._connection, other_end = Pipe()
        os.register_at_fork(after_in_child=self._connection.close)  # A loader may outlive the run.
        start = f"import sys; sys.path[0] = {PACKAGE_PARENT!r}; from {__name__} import serve"
        with other_end:
            command = [sys.executable, "-c", f"{start}; serve({other_end.fileno()})"]
            self._process = subprocess.Popen(command, pass_fds=[other_end.fileno()])
        self._connection.send((url, folder, job, os.getpid(), LEASE_S, PATIENCE_S))

    def has_answered(self, within_s: float | None = 0) -> bool:
        """Raises the answer if it is a failure."""
        if not self._connection.poll(within_s):
            return False
        self._answers += 1
        try:
            failure = self._connection.recv()
        except (EOFError, OSError):
            failure = RunError(f"the process that uploads to {self.url} has died.\nRun it again.")
        if failure:
            raise failure
        return True

    def end(self) -> None:
        """Asks for the last upload."""
        with suppress(OSError):
            self._connection.send("end")

    def close(self, waits: bool = True) -> None:
        """A run that has failed leaves its last state in the bucket too."""
        self.end()
        if not (waits and self._answers):
            self._process.kill()
        self._process.wait()
        self._connection.close()


@contextmanager
def mirrored_sweep(remote: str, root: Path) -> Iterator[None]:
    with closing(Mirror(remote, root)) as mirror:
        mirror.has_answered(None)
        yield
        mirror.end()
        mirror.has_answered(None)


def serve(descriptor: int) -> None:
    """The process's main function."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Its run still needs it after those.
    # A write that is retried for minutes could arrive after the lease has gone to another.
    os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")
    run, failure = Connection(descriptor), None
    url, folder, job, parent, lease_s, patience_s = run.recv()
    try:
        with explaining("mirror to", url):
            check_prefix(bucket := Bucket(url, folder, folder / MIRROR), job)
            with (lease := Lease(bucket, lease_s, is_ending=run.poll)).held():
                restore(bucket, is_sweep=not job)
                uploader = Uploader(bucket, lease, is_sweep=not job)
                run.send(None)
                _keep_uploading(uploader, run, url, lease_s)
                _upload_last(uploader, url, parent, patience_s)
    except RunError as error:
        failure = error
    with suppress(OSError):
        run.send(failure)
    exit_now(0)


def _keep_uploading(uploader: Uploader, run: Connection, url: str, interval_s: float) -> None:
    """Each new checkpoint at once, and all else at intervals. A RunError is final."""
    due_at, warn_at = 0.0, time.monotonic() + interval_s / 3
    while not run.poll(_POLL_S):
        try:
            uploader.upload(is_thorough := time.monotonic() > due_at)
        except RunError:
            raise
        except Exception as error:
            if time.monotonic() > warn_at:
                log.warning(f"cannot upload to {url}: {error}. It is tried until it works.")
                warn_at = math.inf
            continue
        if warn_at == math.inf:
            log.info(f"The upload to {url} has caught up.")
        warn_at = time.monotonic() + interval_s / 3
        due_at = time.monotonic() + interval_s if is_thorough else due_at


def _upload_last(uploader: Uploader, url: str, parent: int, patience_s: float) -> None:
    uploader.progressed_at = time.monotonic()
    while True:
        try:
            return uploader.upload(is_thorough=True)
        except RunError:
            raise
        except Exception as error:
            if time.monotonic() - uploader.progressed_at > patience_s or os.getppid() != parent:
                raise RunError(
                    f"the upload to {url} has not caught up: {error}\nThe local folder is whole, "
                    "and the same command on this machine uploads the rest."
                ) from error
            time.sleep(_POLL_S)

"""`remote=URL`: the process that restores a run or a sweep from its bucket, and then uploads it.

Wherever the uploads break off, the bucket holds what a kill could have left on a disk: all that a
checkpoint needs precedes its manifest, and all that run.json speaks of precedes that.

It is a process so that the loop never waits for it, and so that no forked loader inherits its
client. When its run dies, it tries one last upload, frees the lease and ends.
"""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ...general_util import RunError, UserError, file_sha256, json_sha256, log, write_json
from ...general_util.distributed.processes import STOP_SIGNALS, exit_now
from ..config import Job, moved
from ..config.job import safe_name
from ..runs import (
    Checkpoint,
    Record,
    checkpoint_path,
    frozen,
    open_checkpoint,
    resuming,
    saved_steps,
    url_of,
)
from ..runs.bucket import TRANSFERS, Bucket, explaining, stamp_of
from ..runs.lease import LEASES, Lease
from ..runs.run_folder import CHECKPOINTS, CONFIG, MANIFEST, METRICS, MIRROR, RECORD, RECORD_COPY
from .ranks import PACKAGE_PARENT

LEASE_S = 30.0
PATIENCE_S = 120.0
"""At the end, how long an upload may go without progress."""
_POLL_S = 0.25
_SWEEP, _SWEEP_DATE = "multirun.yaml", ".code/date"
# A run's files, but for those of one machine, and for those that have their own turn.
_OF_RUN = (
    rf"(?!{CHECKPOINTS}/|({MIRROR}|{LEASES}|slurm)/|(.*/)?(\.partial-|__pycache__)"
    rf"|(\.lock|{RECORD_COPY}|queued\.json|{RECORD})$).*"
)


def working_copy_of(remote: str) -> Path:
    """The folder without a run_dir. It has no date, so that the same command finds it again."""
    url = url_of(remote) or remote
    return Path.cwd() / "outputs" / f"{safe_name(url.rpartition('/')[2])}_{json_sha256(url)[:6]}"


class Mirror:
    """The run's end of it. The process answers when the folder is restored, and when it ends."""

    def __init__(self, remote: str, folder: Path, job: Job | None = None) -> None:
        """Without a `job`, the folder is a sweep's."""
        self._url, self._is_restored, self._deadline = url_of(remote) or remote, False, math.inf
        self._connection, other_end = Pipe()
        os.register_at_fork(after_in_child=self._connection.close)  # A loader may outlive the run.
        start = f"import sys; sys.path[0] = {PACKAGE_PARENT!r}; from {__name__} import serve"
        with other_end:
            command = [sys.executable, "-c", f"{start}; serve({other_end.fileno()})"]
            self._process = subprocess.Popen(command, pass_fds=[other_end.fileno()])
        self._connection.send((self._url, folder, job, os.getpid(), LEASE_S, PATIENCE_S))

    def has_answered(self, within_s: float | None) -> bool:
        """Raises the answer if it is a failure."""
        if time.monotonic() > self._deadline:
            self._process.kill()
        if not self._connection.poll(within_s):
            return False
        failure = RunError(f"the upload to {self._url} was broken off.\nRun the command again.")
        with suppress(EOFError, OSError):
            failure = self._connection.recv()
        if failure:
            raise failure
        if self._is_restored:  # So this is the second answer.
            log.info(f"Uploaded to {self._url}")
        self._is_restored = True
        return True

    def end(self, within_s: float = math.inf) -> None:
        """Asks for the last upload."""
        self._deadline = time.monotonic() + within_s
        with suppress(OSError):
            self._connection.send("end")

    def close(self) -> None:
        """A run that has failed leaves its last state in the bucket too."""
        self._connection.close()
        if not self._is_restored:
            self._process.kill()
        self._process.wait()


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
            _check_prefix(bucket := Bucket(url, folder, folder / MIRROR), job)
            with (lease := Lease(bucket, lease_s, is_ending=run.poll)).held():
                _restore(bucket, job)
                uploader = Uploader(bucket, lease, is_sweep=not job)
                run.send(None)
                uploader.keep_up(run, lease_s)
                uploader.finish(parent, patience_s)
    except RunError as error:
        failure = error
    with suppress(OSError):
        run.send(failure)
    exit_now(0)


def _check_prefix(bucket: Bucket, job: Job | None) -> None:
    """Refuses one that holds something else than the job's run, or without a job than a sweep."""
    if bucket.url.startswith("file:") and Path(bucket.root).is_relative_to(bucket.folder):
        raise _taken(bucket, "lies in the folder that it would mirror")
    bucket.list_files()
    names = {os.path.relpath(name, bucket.folder) for name in bucket.versions}
    ours, other = (RECORD, _SWEEP) if job else (_SWEEP, RECORD)
    if other in names or (names and ours not in names and not bucket.files(bucket.folder / LEASES)):
        raise _taken(bucket, f"holds {other if other in names else min(names)}")
    with suppress(PermissionError):  # The credentials may be for this prefix alone.
        if (above := bucket.root.rpartition("/")[0]) and bucket.fs.exists(f"{above}/{LEASES}"):
            raise _taken(bucket, "lies in a sweep or a run, which only its own command may write")
    if job and RECORD in names:
        with tempfile.TemporaryDirectory() as scratch:
            for name in (RECORD, CONFIG):
                bucket.fs.get_file(f"{bucket.root}/{name}", f"{scratch}/{name}")
            if bucket.saved_steps(bucket.folder):
                Path(scratch, CHECKPOINTS).mkdir()  # A failed run without any would give way.
            try:
                resuming.earlier_run(replace(job, config=moved(job.config, Path(scratch))))
            except UserError as error:
                message = str(error).replace(scratch, bucket.url)
                raise UserError(message.replace("another run_dir", "another remote")) from error


def _taken(bucket: Bucket, cause: str) -> UserError:
    return UserError(f"{bucket.url} {cause}.\nChoose another remote.")


def _restore(bucket: Bucket, job: Job | None) -> None:
    """Brings each run of the folder as far as the bucket has it."""

    def take_news(paths: Iterable[Path]) -> None:
        # Nothing from the bucket may become the code that the job imports.
        paths = [p for p in paths if not (job and job.snapshot and p.is_relative_to(job.snapshot))]
        bucket.download(path for path in paths if bucket.changes(path)[0] or not path.exists())

    bucket.list_files()
    records = bucket.files(bucket.folder, RECORD if job else f"[^/]+/{RECORD}")
    behind = [path.parent for path in records if not _is_ahead(path.parent, bucket)]
    take_news(() if job else bucket.files(bucket.folder, f"[^./][^/]*|{_SWEEP_DATE}"))
    for run in behind:
        is_rewritten = bucket.changes(run / RECORD)[0]
        # In this order, a kill leaves a run that is still behind.
        for paths in ([run / CONFIG], [run / RECORD], bucket.files(run, _OF_RUN)):
            take_news(paths)
        (run / RECORD_COPY).unlink(missing_ok=True)
        bucket.download_checkpoint(run, None, goes_on=True)
        # Another machine has gone on, perhaps from before this folder's own checkpoints.
        here = [checkpoint_path(run, step) for step in saved_steps(run)]
        own = [path for path in here if any(bucket.changes(path / MANIFEST))]
        for path in own if is_rewritten and own != here else ():
            shutil.rmtree(path)


def _is_ahead(run: Path, bucket: Bucket) -> bool:
    try:
        ours = Record.read(run / RECORD)
    except UserError:  # It is missing or damaged.
        return False
    bucket.fs.get_file(bucket.place_of(run / RECORD), str(bucket.notes / RECORD))
    theirs = Record.read(bucket.notes / RECORD)
    here, there = _standing(ours, saved_steps(run)), _standing(theirs, bucket.saved_steps(run))
    if here[0] and there[0] and _origin(ours) != _origin(theirs):
        raise _taken(bucket, f"holds another run than the one in {run}")
    return here > there


def _standing(record: Record, steps: list[int]) -> tuple[int, bool, int]:
    is_finished = record.status == "finished"
    return record.step if is_finished else max(steps, default=0), is_finished, len(record.attempts)


def _origin(record: Record) -> list[object]:
    return [record.parent, *((each["started"], each["hosts"]) for each in record.attempts[:1])]


class Uploader:
    """Hard links hold files as they were at one moment, while the run replaces or removes them."""

    def __init__(self, bucket: Bucket, lease: Lease, is_sweep: bool) -> None:
        self._bucket, self._lease, self._is_sweep = bucket, lease, is_sweep
        self._folder, self._links, self._progressed_at = bucket.folder, bucket.notes / "held", 0.0
        self._opened = os.open(self._folder, os.O_RDONLY)  # No other folder can get its number.
        self._held: dict[Path, tuple[Path, list[int]]] = {}
        self._uploaded: dict[Path, list[int]] = {}
        """By run, the stamp of its record's copy, which changes with each checkpoint and status."""

    def keep_up(self, run: Connection, interval_s: float) -> None:
        """Each new checkpoint at once, and all else at intervals, until the run ends."""
        due_at, warn_at = 0.0, time.monotonic() + interval_s / 3
        while not run.poll(_POLL_S):
            is_due = time.monotonic() > due_at
            if not (failure := self.upload(is_due)):
                due_at = time.monotonic() + interval_s if is_due else due_at
                warn_at = time.monotonic() + interval_s / 3
            elif time.monotonic() > warn_at:
                log.warning(f"cannot upload to {self._bucket.url}: {failure}. It is tried again.")
                warn_at = time.monotonic() + 10 * interval_s

    def finish(self, parent: int, patience_s: float) -> None:
        self._progressed_at = time.monotonic()
        while failure := self.upload(is_thorough=True):
            if time.monotonic() - self._progressed_at > patience_s or os.getppid() != parent:
                raise RunError(
                    f"the upload to {self._bucket.url} has not caught up: {failure}\nThe local "
                    "folder is whole, and the same command on this machine uploads the rest."
                )
            time.sleep(_POLL_S)

    def upload(self, is_thorough: bool) -> Exception | None:
        """Unless it `is_thorough`, only the runs that have a new checkpoint or status.

        Returns a failure that may pass, and raises one that is final.
        """
        if stamp_of(self._folder)[:1] != [os.fstat(self._opened).st_ino]:
            raise RunError(f"{self._folder} was moved or deleted, so it is not uploaded.")
        failures: list[Exception] = []
        with self._trying(failures):
            self._lease.check()
            if is_thorough:
                self._bucket.list_files()
                self._upload_sweeps_own()
        for record in self._folder.glob(f"[!.]*/{RECORD}" if self._is_sweep else RECORD):
            stamp = stamp_of(record.with_name(RECORD_COPY))
            if is_thorough or self._uploaded.get(record) != stamp:
                with self._trying(failures):  # One damaged run must not hold the others back.
                    self._upload_run(record.parent)
                    self._uploaded[record] = stamp
        return failures[0] if failures else None

    @contextmanager
    def _trying(self, failures: list[Exception]) -> Iterator[None]:
        self._held = {}
        try:
            yield
        except Exception as error:
            if type(error) is RunError:  # The lease is lost.
                raise
            failures.append(error)
        finally:
            shutil.rmtree(self._links, ignore_errors=True)

    def _upload_sweeps_own(self) -> None:
        if self._is_sweep:
            paths = [*self._folder.glob("[!.]*.*"), self._folder / _SWEEP_DATE]
            self._send(self._hold_changed(filter(Path.is_file, paths)), {})

    def _upload_run(self, run: Path) -> None:
        record, checkpoints = Record.read(self._hold(run / RECORD)), []
        if steps := saved_steps(run):
            newest = self._hold_checkpoint(run, steps[-1])
            kept = sorted(record.steps_kept_with(newest.progress) & {*steps[:-1]})
            checkpoints = [*(self._hold_checkpoint(run, step) for step in kept), newest]
        checksums = {path: sha for each in checkpoints for path, sha in each.files.items()}
        tensors = self._hold_changed(checksums)
        manifests = self._hold_changed(each.path / MANIFEST for each in checkpoints)
        final = record.checksums if record.status == "finished" else {}
        # A folder that is being deleted may lack these two, and must then fail.
        others = {*_files_in(run), *([run / CONFIG, run / METRICS] if checkpoints else ())}
        self._send(self._hold_changed(others), {run / name: final[name] for name in final})
        self._send(tensors, checksums)
        if manifests:
            self._upload_sweeps_own()  # No job may get ahead of the decisions.
            # A checkpoint must find its attempt in run.json, which must not speak of it yet.
            early = replace(record, status="running", checkpoint_step=None)
            write_json(self._links / "early", asdict(early))
            self._lease.check()
            self._bucket.upload(run / RECORD, self._links / "early", [])
        for path in (*manifests, *self._hold_changed([run / RECORD])):
            self._send([path], {})
        if manifests:
            self._remove_old(run, checkpoints)

    def _hold(self, path: Path) -> Path:
        link = self._links / path.relative_to(self._folder)
        if path not in self._held:
            self._held[path] = link, stamp_of(path)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.hardlink_to(path)
            except OSError:
                shutil.copyfile(path, link)
        return link

    def _hold_checkpoint(self, run: Path, step: int) -> Checkpoint:
        path = checkpoint_path(run, step)
        held = open_checkpoint(self._hold(path / MANIFEST).parent, verifies_tensors=False)
        return replace(held, path=path)

    def _hold_changed(self, paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if any(self._bucket.changes(path)) and self._hold(path)]

    def _send(self, paths: list[Path], checksums: dict[Path, str]) -> None:
        def send(path: Path) -> None:
            link, stamp = self._held[path]
            is_checked = path in checksums and not frozen.is_shortened(link)
            if is_checked and file_sha256(link) != checksums[path]:
                raise ValueError(f"{path} does not match its checksum")
            self._lease.check()
            self._bucket.upload(path, link, stamp)
            self._progressed_at = time.monotonic()

        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(send, paths))

    def _remove_old(self, run: Path, needed: list[Checkpoint]) -> None:
        """Those that the folder has given up. Manifests go first, so none is left in part."""
        here = [checkpoint_path(run, step) for step in saved_steps(run)]
        # The same step in the bucket may be from another machine, which went on differently.
        kept = {path for path in here if not any(self._bucket.changes(path / MANIFEST))}
        kept |= {path for each in needed for path in (each.path, *each.files)}
        kept |= {*run.glob(f"{CHECKPOINTS}/frozen/*")}
        files = self._bucket.files(run, rf"{CHECKPOINTS}/(step-\d+|frozen)/[^/]+")
        with suppress(PermissionError):  # A bucket may forbid deleting.
            for path in sorted(files, key=lambda path: path.name != MANIFEST):
                if path.parent < needed[-1].path and kept.isdisjoint([path, path.parent]):
                    self._lease.check()
                    self._bucket.remove(path)


def _files_in(run: Path) -> list[Path]:
    found = (Path(place, name) for place, _, names in os.walk(run) for name in names)
    paths = [path for path in found if re.fullmatch(_OF_RUN, str(path.relative_to(run)))]
    return [path for path in paths if path.is_file() and not path.is_symlink()]

"""Keeping a bucket and a run's or a sweep's folder alike. Imports no torch.

Wherever the uploads break off, the bucket holds what a kill could have left on a disk: all that a
checkpoint needs precedes its manifest, and all that run.json speaks of precedes that.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ...general_util.errors import RunError, UserError
from ...general_util.files import file_sha256, write_json
from ..config.identity import moved
from ..config.job import Job
from . import frozen, resuming
from .bucket import TRANSFERS, Bucket, stamp_of
from .checkpoint import Checkpoint, checkpoint_path, open_checkpoint, saved_steps
from .lease import LEASES, Lease
from .run_folder import CHECKPOINTS, CLEANED, CONFIG, MANIFEST, MIRROR, RECORD, RECORD_COPY, Record

_SWEEP = "multirun.yaml"
_OF_SWEEP = r"[^./][^/]*|\.code/date"
# A run's files, but for those of one machine, and for those that have their own turn.
_OF_RUN = (
    rf"(?!{CHECKPOINTS}/(?!{CLEANED})|({MIRROR}|{LEASES}|slurm)/|(.*/)?(\.partial-|__pycache__)"
    rf"|(\.lock|{RECORD_COPY}|queued\.json|{RECORD})$).*"
)


def check_prefix(bucket: Bucket, job: Job | None) -> None:
    """Refuses one that holds something else than the job's run, or without a job than a sweep."""
    bucket.list_files()
    names = {os.path.relpath(name, bucket.folder) for name in bucket.versions}
    ours, other = (RECORD, _SWEEP) if job else (_SWEEP, RECORD)
    if other in names or (names and ours not in names and not bucket.files(bucket.folder / LEASES)):
        raise _taken(bucket, f"holds {other if other in names else min(names)}")
    if bucket.fs.exists(f"{bucket.root.rpartition('/')[0]}/{LEASES}"):
        raise _taken(bucket, "lies in a sweep or a run, which only its own command may write")
    if not (job and RECORD in names):
        return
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


def restore(bucket: Bucket, is_sweep: bool) -> None:
    """Brings each run of the folder as far as the bucket has it."""

    def take_news(paths: Iterable[Path]) -> None:
        bucket.download(path for path in paths if bucket.has_news(path))

    bucket.list_files()
    records = bucket.files(bucket.folder, f"[^/]+/{RECORD}" if is_sweep else RECORD)
    behind = [path.parent for path in records if not _is_ahead(path.parent, bucket)]
    if is_sweep:
        take_news(bucket.files(bucket.folder, _OF_SWEEP))
    for run in behind:
        # In this order, a kill leaves a run that is still behind.
        take_news([run / CONFIG])
        take_news([run / RECORD])
        (run / RECORD_COPY).unlink(missing_ok=True)
        take_news(bucket.files(run, _OF_RUN))
        bucket.download_to_go_on(run)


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
        self._folder, self._links = bucket.folder, bucket.notes / "held"
        self._opened = os.open(self._folder, os.O_RDONLY)  # No other folder can get its number.
        self._held: dict[Path, tuple[Path, list[int]]] = {}
        self._uploaded: dict[Path, list[int]] = {}
        """By run, the stamp of its record's copy, which changes with each checkpoint and status."""
        self.progressed_at = 0.0

    def upload(self, is_thorough: bool) -> None:
        """Unless it `is_thorough`, only the runs that have a new checkpoint or status."""
        if stamp_of(self._folder)[:1] != [os.fstat(self._opened).st_ino]:
            raise RunError(f"{self._folder} was moved or deleted, so it is not uploaded.")
        self._lease.check()
        if is_thorough:
            self._let_go()
            self._bucket.list_files()
            self._upload_sweeps_own()
            self._let_go()
        failures = []
        for record in self._folder.glob(f"[!.]*/{RECORD}" if self._is_sweep else RECORD):
            stamp = stamp_of(record.with_name(RECORD_COPY))
            if is_thorough or self._uploaded.get(record) != stamp:
                try:
                    self._upload_run(record.parent)
                    self._uploaded[record] = stamp
                except Exception as error:  # One damaged run must not hold the others back.
                    failures.append(error)
                self._let_go()
        if failures:
            raise OSError(str(failures[0]))

    def _upload_sweeps_own(self) -> None:
        if self._is_sweep:
            paths = [*self._folder.glob("[!.]*.*"), self._folder / ".code/date"]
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
        if record.status == "finished":
            checksums |= {run / name: sha for name, sha in record.checksums.items()}
        self._send(self._hold_changed(_files_in(run)), checksums)
        self._send(tensors, checksums)
        if manifests:
            self._upload_sweeps_own()  # No job may get ahead of the decisions.
            # A checkpoint must find its attempt in run.json, which must not speak of it yet.
            early, unsaved = self._links / "early", replace(record, checkpoint_step=None)
            write_json(early, asdict(replace(unsaved, status="running")))
            self._lease.check()
            self._bucket.upload(run / RECORD, early, [])
        for path in (*manifests, *self._hold_changed([run / RECORD])):
            self._send([path], {})
        if manifests:
            self._remove_old(run, checkpoints)

    def _hold(self, path: Path) -> Path:
        link = self._links / path.relative_to(self._folder)
        if not link.exists():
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
        return [path for path in paths if not self._bucket.is_current(path) and self._hold(path)]

    def _let_go(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)
        self._held = {}

    def _send(self, paths: list[Path], checksums: dict[Path, str]) -> None:
        def send(path: Path) -> None:
            link, stamp = self._held[path]
            is_checked = path in checksums and not frozen.is_shortened(link)
            if is_checked and file_sha256(link) != checksums[path]:
                raise ValueError(f"{path} does not match its checksum")
            self._lease.check()
            self._bucket.upload(path, link, stamp)
            self.progressed_at = time.monotonic()

        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(send, paths))

    def _remove_old(self, run: Path, needed: list[Checkpoint]) -> None:
        """Those that the folder has given up. Manifests go first, so none is left in part."""
        here = [checkpoint_path(run, step) for step in saved_steps(run)]
        kept = {*here, *(each.path for each in needed), *(p for each in needed for p in each.files)}
        files = self._bucket.files(run, rf"{CHECKPOINTS}/(step-\d+|frozen)/[^/]+")
        with suppress(PermissionError):  # A bucket may forbid deleting.
            for path in sorted(files, key=lambda path: path.name != MANIFEST):
                is_older = path.parent < needed[-1].path
                if is_older and kept.isdisjoint([path, path.parent]) and not path.exists():
                    self._lease.check()
                    self._bucket.remove(path)


def _files_in(run: Path) -> list[Path]:
    found = (Path(place, name) for place, _, names in os.walk(run) for name in names)
    paths = [path for path in found if re.fullmatch(_OF_RUN, str(path.relative_to(run)))]
    return [path for path in paths if path.is_file() and not path.is_symlink()]

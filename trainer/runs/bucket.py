"""A URL of fsspec's, and a local copy of what lies there. `fetch` makes one in the cache.

Files keep their names in the bucket, so any tool can copy a run out of it. Imports no torch.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ...general_util import RunError, UserError, json_sha256, replacing
from ...general_util.files import cache_folder
from ...general_util.redaction import secret_spans
from ..config.data_sources import URL
from . import frozen
from .checkpoint import DamagedCheckpoint, checkpoint_path, open_checkpoint
from .run_folder import EMA_WEIGHTS, MANIFEST, RECORD, STATE, WEIGHTS, Record

# Each store has its own word for an object's version.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "Last-Modified", "blob_id")
TRANSFERS = 4
"""Files at a time. Each takes up to 100 MB of memory."""
_HASHED = r"(code|tokenizer)-[\da-f]{8,}"
_RECORDS = (
    rf"(?!(.*/)?{_HASHED}/)(.*/)?"
    r"((run|halving|evaluation)\.json|(config|multirun)\.yaml|metrics\.jsonl|\.lease/\d+)"
)
_SETUP = (
    rf"{_RECORDS}|{_HASHED}/.*|data-.*\.parquet|(trained|tensors)-[^/]*\.safetensors|{MANIFEST}"
)
_NEEDED = {
    "all": ".*",
    "record": _RECORDS,
    "report": rf"{_RECORDS}|(.*/)?images/.*\.png",
    "setup": _SETUP,
    "final": f"{_SETUP}|{WEIGHTS}|{STATE}",
    "ema": f"{_SETUP}|{WEIGHTS}|{EMA_WEIGHTS}|{STATE}",
}


class NotInBucket(UserError):
    """The file is missing or forbidden: a store may answer either way for one that is missing."""


def url_of(path: str | os.PathLike[str]) -> str | None:
    """None for a local path. One that `fetch` has returned still stands for its URL."""
    text, cache = os.fspath(path), cache_folder("fetched")
    if cache in Path(text).parents:
        first, *parts = Path(text).relative_to(cache).parts
        protocol, mark, query = unquote(first).partition("?")
        text = f"{protocol}:/{'/'.join(parts)}{mark}{query}"
    if not (match := URL.fullmatch(text)):
        return None
    protocol, slashes, place, query = match.groups()
    if secret_spans(f"{protocol}://{place}{query}") or "<secret" in text or "/../" in f"/{place}/":
        raise UserError(
            f"a {protocol}:// URL may hold no password, no signature and no '..'.\n"
            "Give credentials in the environment, as the store's own tools take them."
        )
    if protocol == "file":
        place = os.path.abspath(place if slashes == "//" else f"/{place}")
    return f"{protocol}://{place.rstrip('/')}{query}"


@contextmanager
def explaining(action: str, url: str) -> Iterator[None]:
    """Each store's library has exceptions of its own."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        kind = NotInBucket if isinstance(error, FileNotFoundError | PermissionError) else UserError
        raise kind(
            f"cannot {action} {url}: {type(error).__name__}: {error}\nCheck the URL, the network, "
            "your credentials, and that the store's extra is installed: s3, gcs or azure."
        ) from error


def stamp_of(path: Path) -> list[int]:
    """It changes with the file, and is empty for a missing one."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return []


class Bucket:
    """A URL, and the `folder` that is its copy. A file is always named by its local path.

    For each file that was transferred, a note in `notes` has its version there and its stamp here.
    """

    def __init__(self, url: str, folder: Path, notes: Path) -> None:
        from fsspec.core import url_to_fs

        # By default, s3fs holds ten parts of a large file in memory.
        options = {"max_concurrency": 1} if url.startswith("s3") else {}
        self.fs, self.root = url_to_fs(url, use_listings_cache=False, **options)
        self.url, self.folder, self.notes = url, folder, notes
        self.versions: dict[str, str | None] = {}
        """Of what the bucket is known to hold."""
        notes.mkdir(parents=True, exist_ok=True)

    def list_files(self) -> None:
        """Leaves out the marks of folders, and the names that would lead out of the copy."""
        self.versions = {
            f"{self.folder}{name.removeprefix(self.root)}": _version_in(info)
            for name, info in self.fs.find(self.root, detail=True).items()
            if f"{name}/".startswith(f"{self.root}/") and not re.search(r"/\.{0,2}(/|$)", name)
        }

    def files(self, folder: Path, pattern: str = ".*") -> list[Path]:
        """The bucket's, whose names from `folder` on match."""
        inside = re.compile(f"{re.escape(str(folder))}/(?:{pattern})")
        return [Path(name) for name in filter(inside.fullmatch, self.versions)]

    def saved_steps(self, run: Path) -> list[int]:
        """Those of the whole checkpoints, oldest first."""
        manifests = self.files(run, rf"checkpoints/step-\d+/{MANIFEST}")
        return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)

    def place_of(self, path: Path) -> str:
        return self.root + str(path).removeprefix(str(self.folder))

    def note_of(self, path: Path) -> Path:
        return self.notes / json_sha256(str(path))

    def changes(self, path: Path) -> tuple[bool, bool]:
        """Whether the file has changed there, and here, since it was transferred."""
        with suppress(OSError, ValueError):
            version, stamp = json.loads(self.note_of(path).read_bytes())
            return not version or version != self.versions.get(str(path)), stamp != stamp_of(path)
        return True, True

    def download(self, paths: Iterable[Path]) -> None:
        """Those that the bucket has, unless they are here already."""
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self._download, {path for path in paths if str(path) in self.versions}))

    def _download(self, path: Path) -> None:
        with self.note_of(path).open("a") as note:
            with suppress(OSError):  # One process downloads, while other ranks and jobs wait.
                fcntl.flock(note, fcntl.LOCK_EX)
            if any(self.changes(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    self.fs.get_file(self.place_of(path), str(scratch))
                note.truncate(0)
                json.dump([self.versions[str(path)], stamp_of(path)], note)

    def download_checkpoint(self, run: Path, up_to: int | None, goes_on: bool = False) -> None:
        """The newest sound one, and with `goes_on` those that a run keeps with it."""
        for step in reversed([s for s in self.saved_steps(run) if up_to is None or s <= up_to]):
            with suppress(DamagedCheckpoint):  # Whoever opens the run reports it.
                self.download([(path := checkpoint_path(run, step)) / MANIFEST])
                self.download(files := open_checkpoint(path, verifies_tensors=False).files)
                if any(map(frozen.is_shortened, filter(Path.exists, files))):
                    self.download([run / WEIGHTS])
                others = Record.read(run / RECORD).steps_kept_with(open_checkpoint(path).progress)
                for other in others - {step} if goes_on else ():
                    self.download_checkpoint(run, other)
                return

    def upload(self, path: Path, content: Path, stamp: list[int]) -> None:
        """`content` is the file as it was when it had this stamp.

        A writer that is killed leaves part of a file, on SeaweedFS too. That does no harm only for
        new tensors and code, whose checksums will follow. All else goes by way of a scratch name.
        """
        place = self.place_of(path)
        scratch = self.place_of(path.with_name(f".partial-{path.name}"))
        if not self.fs.async_impl:
            self.fs.makedirs(self.place_of(path.parent), exist_ok=True)
            self.fs.put_file(str(content), scratch)
            self.fs.mv(scratch, place)
        elif path.suffix in (".safetensors", ".py") and str(path) not in self.versions:
            self.fs.put_file(str(content), place)
        else:
            self.fs.put_file(str(content), scratch)
            self.fs.cp_file(scratch, place)
            with suppress(PermissionError):  # A bucket may forbid deleting.
                self.fs.rm_file(scratch)
        self.versions[str(path)] = version = _version_in(self.fs.info(place))
        self.note_of(path).write_text(json.dumps([version, stamp]))

    def remove(self, path: Path) -> None:
        self.fs.rm_file(self.place_of(path))
        del self.versions[str(path)]
        self.note_of(path).unlink(missing_ok=True)
        if not (self.fs.async_impl or self.fs.ls(self.place_of(path.parent))):
            self.fs.rmdir(self.place_of(path.parent))  # Such a store has real folders.


def _version_in(info: dict[str, Any]) -> str | None:
    return next((f"{info['size']} {info[key]}" for key in _VERSION_KEYS if info.get(key)), None)


def fetch(path: str | os.PathLike[str], what: str | int = "all") -> Path:
    """A local path as it is. For a URL, its copy in the cache, brought up to date.

    Of a run, or of a folder of runs, `what` says how much is needed: "record" (the status, the
    config and the metrics), "report" (and the pictures), or "setup" (and the code, the tokenizer
    and the like). With that come the weights of "final", "ema", "best", "last" or a step, or with
    "latest" the final ones if there are any, and else the last.
    """
    if not (url := url_of(path)):
        return Path(path)
    protocol, place, query = re.split(r"://([^?]*)", url, maxsplit=1)
    # Messages show the URL again, through `with_urls`.
    local = cache_folder("fetched") / quote(protocol + query, safe="") / place.lstrip("/")
    with explaining("fetch", url):
        bucket = Bucket(url, local, cache_folder("fetched") / ".notes")
        if (info := bucket.fs.info(bucket.root))["type"] == "file":
            bucket.versions[str(local)] = _version_in(info)
            bucket.download([local])
            return local
        bucket.list_files()
        for file in list(local.rglob("[!.]*")):
            if str(file) not in bucket.versions and bucket.note_of(file).exists():
                with suppress(OSError):
                    file.unlink()
                    os.removedirs(file.parent)
        bucket.download(bucket.files(local, _NEEDED.get(str(what), _SETUP)))
        if what not in _NEEDED and (local / RECORD).exists():
            record = Record.read(local / RECORD)
            if record.status == "finished" and what in ("latest", record.final_step):
                bucket.download([local / WEIGHTS, local / STATE])
            if record.status != "finished" or what != "latest":
                step = what if isinstance(what, int) else {"best": record.best_step}.get(what)
                bucket.download_checkpoint(local, step, goes_on=isinstance(what, int))
    return local


def fetch_weights(path: str | os.PathLike[str]) -> Path:
    """A run, a checkpoint or a file of weights. A part of a run comes with the run's setup."""
    url = url_of(path) or ""
    if part := re.fullmatch(r"(.*?)/(checkpoints/step-(\d+).*|[^/]*\.safetensors)", url):
        with suppress(NotInBucket):
            fetch(f"{part[1]}/{RECORD}")
            fetch(part[1], int(part[3]) if part[3] else "setup")
    return fetch(path, "latest")

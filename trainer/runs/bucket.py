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

from ...general_util.errors import RunError, UserError
from ...general_util.files import json_sha256, replacing
from ...general_util.redaction import secret_spans
from . import frozen
from .checkpoint import Checkpoint, DamagedCheckpoint, checkpoint_path, open_checkpoint
from .run_folder import EMA_WEIGHTS, MANIFEST, RECORD, STATE, WEIGHTS, Record

# Path makes s3:/lab/run of s3://lab/run.
_URL = re.compile(r"([a-z][a-z\d+]+):(/+)([^?]*)(.*)")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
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
    "final": f"{_SETUP}|{WEIGHTS}|{STATE}",
    "ema": f"{_SETUP}|{EMA_WEIGHTS}|{STATE}",
}


class NotInBucket(UserError):
    pass


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anyrank", "fetched").expanduser()


def url_of(path: str | os.PathLike[str]) -> str | None:
    """None for a local path. One that `fetch` has returned still stands for its URL."""
    text = os.fspath(path)
    if _cache() in Path(text).parents:
        first, *parts = Path(text).relative_to(_cache()).parts
        protocol, mark, query = unquote(first).partition("?")
        text = f"{protocol}:/{'/'.join(parts)}{mark}{query}"
    if not (match := _URL.fullmatch(text)):
        return None
    protocol, slashes, place, query = match.groups()
    if protocol == "file":
        place = os.path.abspath(place if slashes == "//" else f"/{place}")
    url = f"{protocol}://{place.rstrip('/')}{query}"
    if secret_spans(url) or "<secret" in url or ".." in place.split("/"):
        raise UserError(
            f"a {protocol}:// URL may hold no password, no signature and no '..'.\n"
            "Give credentials in the environment, as the store's own tools take them."
        )
    return url


@contextmanager
def explaining(action: str, url: str) -> Iterator[None]:
    """Each store's library has exceptions of its own."""
    try:
        yield
    except RunError:
        raise
    except ImportError as error:
        extra = _EXTRAS.get(url.partition(":")[0])
        advice = f"Run: pip install 'anyrank[{extra}]'" if extra else "Install that."
        raise UserError(f"cannot {action} {url}: {error}\n{advice}") from error
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError | PermissionError)
        raise (NotInBucket if is_missing else UserError)(
            f"cannot {action} {url}: {type(error).__name__}: {error}\n"
            "Check the URL, the network and your credentials."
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
        found, prefix = {}, f"{self.root}/"
        for name, info in self.fs.find(self.root, detail=True).items():
            parts = name.removeprefix(prefix).split("/")
            if (name.startswith(prefix) or name == self.root) and not {"", ".."} & {*parts}:
                found[f"{self.folder}{name.removeprefix(self.root)}"] = _version_in(info)
        self.versions = found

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

    def _noted(self, path: Path) -> list[Any]:
        with suppress(OSError, ValueError):
            return json.loads(self.note_of(path).read_bytes())
        return [None, None]

    def is_current(self, path: Path) -> bool:
        """Whether neither side has changed since the file was transferred."""
        version = self.versions.get(str(path))
        return version is not None and self._noted(path) == [version, stamp_of(path)]

    def has_news(self, path: Path) -> bool:
        """Whether it is missing here, or has changed there."""
        return not path.exists() or self._noted(path)[0] != self.versions.get(str(path))

    def download(self, paths: Iterable[Path]) -> None:
        """Those that the bucket has, unless they are here already."""
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self._download, {path for path in paths if str(path) in self.versions}))

    def _download(self, path: Path) -> None:
        with self.note_of(path).open("a") as note:
            with suppress(OSError):  # One process downloads, while other ranks and jobs wait.
                fcntl.flock(note, fcntl.LOCK_EX)
            if not self.is_current(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    self.fs.get_file(self.place_of(path), str(scratch))
                note.truncate(0)
                json.dump([self.versions[str(path)], stamp_of(path)], note)

    def download_checkpoint(self, run: Path, step: int) -> Checkpoint:
        path = checkpoint_path(run, step)
        self.download([path / MANIFEST])
        self.download(files := open_checkpoint(path, verifies_tensors=False).files)
        if any(map(frozen.is_shortened, filter(Path.exists, files))):
            self.download([run / WEIGHTS])
        return open_checkpoint(path)

    def download_newest(self, run: Path, up_to: int | None = None) -> Checkpoint | None:
        """The newest sound checkpoint. Whoever opens the run reports a damaged one after it."""
        for step in reversed(self.saved_steps(run)):
            if up_to is None or step <= up_to:
                with suppress(DamagedCheckpoint):
                    return self.download_checkpoint(run, step)
        return None

    def download_to_go_on(self, run: Path, up_to: int | None = None) -> None:
        if newest := self.download_newest(run, up_to):
            for step in Record.read(run / RECORD).steps_kept_with(newest.progress):
                with suppress(DamagedCheckpoint):
                    self.download_checkpoint(run, step)

    def upload(self, path: Path, content: Path, stamp: list[int]) -> None:
        """`content` is the file as it was when it had this stamp."""
        place = self.place_of(path)
        if self.fs.async_impl:  # An object appears whole or not at all.
            self.fs.put_file(str(content), place)
        else:
            scratch = self.place_of(path.with_name(f".partial-{path.name}"))
            self.fs.makedirs(self.place_of(path.parent), exist_ok=True)
            self.fs.put_file(str(content), scratch)
            self.fs.mv(scratch, place)
        self.versions[str(path)] = version = _version_in(self.fs.info(place))
        self.note_of(path).write_text(json.dumps([version, stamp]))

    def remove(self, path: Path) -> None:
        self.fs.rm_file(self.place_of(path))
        del self.versions[str(path)]
        self.note_of(path).unlink(missing_ok=True)
        with suppress(OSError):
            if not self.fs.async_impl:  # It has real folders.
                self.fs.rmdir(self.place_of(path.parent))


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
    protocol, _, rest = url.partition("://")
    place, mark, query = rest.partition("?")
    local = _cache() / quote(protocol + mark + query, safe="") / place.lstrip("/")
    with explaining("fetch", url):
        bucket = Bucket(url, local, _cache() / ".notes")
        if (info := bucket.fs.info(bucket.root))["type"] == "file":
            bucket.versions[str(local)] = _version_in(info)
            bucket.download([local])
            return local
        bucket.list_files()
        for file in filter(Path.is_file, list(local.rglob("[!.]*"))):
            if str(file) not in bucket.versions and bucket.note_of(file).exists():
                file.unlink()
                with suppress(OSError):
                    os.removedirs(file.parent)
        bucket.download(bucket.files(local, _NEEDED.get(str(what), _SETUP)))
        if what not in (*_NEEDED, "setup") and (local / RECORD).exists():
            _fetch_weights(bucket, what)
    return local


def _fetch_weights(bucket: Bucket, what: str | int) -> None:
    run, record = bucket.folder, Record.read(bucket.folder / RECORD)
    if record.status == "finished" and what == "latest":
        bucket.download([run / WEIGHTS, run / STATE])
    elif isinstance(what, int):
        bucket.download_to_go_on(run, what)
        bucket.download([run / WEIGHTS, run / STATE] if what == record.final_step else [])
    else:
        bucket.download_newest(run, record.best_step if what == "best" else None)


def fetch_weights(path: str | os.PathLike[str]) -> Path:
    """A run, a checkpoint or a file of weights. A part of a run comes with the run's setup."""
    local = fetch(path, "latest")
    if url_of(local) and not (local / RECORD).exists():
        for folder in local.parents[:3]:  # A checkpoint's files lie three deep.
            with suppress(NotInBucket):
                if _cache() in folder.parent.parents:
                    fetch(folder / RECORD)
                    fetch(folder, "setup")
                    break
        if (local / MANIFEST).exists():
            files = open_checkpoint(local, verifies_tensors=False).files
            if any(frozen.is_shortened(fetch(file)) for file in files):
                fetch(local.parents[1] / WEIGHTS)
    return local

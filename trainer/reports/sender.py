"""The process that passes a run's metrics to W&B or MLflow, and tries again while that is down.

Its input is a file that grows: a line of JSON for the Request, one for each Row, and one for the
final status. Its output is messages for the run's log, each after its level.

A connection is one run in a tracker, and any call of it may fail or hang. `address` says where the
user finds the run, and `rows_stored` how many of the rows sent so far the tracker has.
"""

import heapq
import json
import math
import os
import re
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast
from urllib.parse import urlparse

import psutil
from filelock import FileLock
from PIL import Image

from ...general_util.distributed.processes import STOP_SIGNALS
from ...general_util.logger import RedactedStream
from ...general_util.redaction import redacted
from ..config.identity import flatten
from ..config.schema import Node
from ..config.secrets import hidden
from ..runs.metrics import Picture, pictures_in
from ..runs.stored_run import find_run
from .history import SPEEDS, all_lines

_POLL_S = 0.2
_MAX_RETRY_WAIT_S = 60
_MAX_BATCH_ROWS = 200


class Request(NamedTuple):
    """What a sender is to do."""

    kind: str
    run_dir: str
    run_id: str
    start_step: int
    config: Node
    options: Node
    close_timeout_s: float
    trainer_pid: int


class Row(NamedTuple):
    step: int
    values: dict[str, float | str]
    """A text is a picture's path in the run folder."""
    time: float

    @classmethod
    def of_metrics(cls, step: int, metrics: dict[str, Any]) -> "Row":
        values: Node = {name: math.nan if v is None else float(v) for name, v in metrics.items()}
        return cls(step, values, time.time())

    @classmethod
    def of_picture(cls, picture: Picture) -> "Row":
        return cls(picture.step, {picture.name: str(picture.path_in(Path()))}, time.time())


def main() -> None:
    # SLURM signals every process of a job. The run saves first, and then closes its loggers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    request, messages = Request(*json.loads(sys.stdin.buffer.readline())), os.dup(1)
    os.dup2(2, 1)  # What the client prints goes to its log file.
    hidden(request.options)  # The client's errors may quote the password in its address.
    sys.stdout = sys.stderr = cast(TextIO, RedactedStream(sys.stderr))
    threading.Thread(target=_end_after_trainer, args=[request], daemon=True).start()
    levels_said = set()

    def say(level: str, text: str) -> None:
        """Once for each level, so that a long outage does not fill the run's log."""
        if level not in levels_said:
            levels_said.add(level)
            with suppress(OSError):
                os.write(messages, f"{level} {text}\n".encode(errors="replace"))

    # After a failure it starts over, and the ledger says what is left.
    wait_s, connect = 1, WandbConnection if request.kind == "wandb" else MLflowConnection
    while True:
        is_last_try = _final_status(request)
        try:
            # The sender of a killed attempt may still be finishing.
            with FileLock(Path(request.run_dir, request.kind, "sender.lock")):
                connection = connect(request)
                say("info", f"logging to {connection.address}")
                return _send_all(request, connection)
        except Exception as error:
            traceback.print_exc()
            reason = " ".join(redacted(f"{type(error).__name__}: {error}").split())[:400]
            say("warning", f"cannot send metrics, but training goes on. {reason}")
        if is_last_try:
            sys.stderr.flush()
            kill_with_children(os.getpid())  # A client's exit handlers would wait for the server.
        retry_at, wait_s = time.monotonic() + wait_s, min(2 * wait_s, _MAX_RETRY_WAIT_S)
        while time.monotonic() < retry_at and not _final_status(request):
            time.sleep(_POLL_S)


def _send_all(request: Request, connection: "WandbConnection | MLflowConnection") -> None:
    sys.stdin.buffer.seek(0)
    sys.stdin.buffer.readline()  # The request.
    # What was logged before this attempt: by a killed one, or by a fork's parent.
    run_dir, start = Path(request.run_dir), request.start_step
    drawn = map(Row.of_picture, pictures_in(run_dir))
    stored = heapq.merge(_logged_rows(run_dir), drawn, key=lambda row: row.step) if start else ()
    earlier = takewhile(lambda row: row.step <= start, stored)
    with Path(run_dir, request.kind, f"sent-{connection.run_id}.jsonl").open("a+b") as file:
        ledger = Ledger(file, connection.rows_stored, start)
        while True:
            status = _final_status(request)  # First, since rows may arrive until it is known.
            batch = list(islice(chain(earlier, _waiting_rows()), _MAX_BATCH_ROWS))
            if rows := list(filter(None, map(ledger.unsent, batch))):
                connection.send(rows, ledger.rows)
                ledger.add(rows)
            if status and not batch:
                return connection.finish(status)
            time.sleep(0 if status or len(batch) == _MAX_BATCH_ROWS else _POLL_S)


def _logged_rows(run_dir: Path) -> Iterator[Row]:
    for line in all_lines(run_dir):
        line.pop("epoch", None)
        with suppress(ValueError, TypeError):
            yield Row.of_metrics(line.pop("step"), line)


def _waiting_rows() -> Iterator[Row]:
    while (text := sys.stdin.buffer.readline()).endswith(b"]\n"):
        yield Row(*json.loads(text))
    sys.stdin.buffer.seek(-len(text), os.SEEK_CUR)  # The status, or a line that is being written.


def _final_status(request: Request) -> str | None:
    """None while the run goes on. Its status is the only line of the input that is a string."""
    has_died = os.getppid() != request.trainer_pid
    if written := re.search(rb'\n"(\w+)"\n', os.pread(0, 32, os.fstat(0).st_size - 32)):
        return written[1].decode()
    return (recorded_status(Path(request.run_dir)) or "interrupted") if has_died else None


def recorded_status(run_dir: Path) -> str | None:
    """How the run ended, if run.json says so."""
    run = find_run(run_dir)
    return run.status if run and run.status != "running" else None


def _end_after_trainer(request: Request) -> None:
    """A trainer that was killed cannot end a sender that hangs."""
    while os.getppid() == request.trainer_pid:
        time.sleep(_POLL_S)
    time.sleep(request.close_timeout_s)
    kill_with_children(os.getpid())


def kill_with_children(pid: int) -> None:
    """W&B's client starts a service in a session of its own."""
    with suppress(psutil.Error):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.Error):
                process.kill()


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
            # As text, NaN equals NaN. A speed is never the same twice, so it is sent once.
            if name not in sent or (repr(sent[name]) != repr(value) and name not in SPEEDS)
        }
        return row._replace(values=values) if values and row.step >= self._complete_before else None

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._file.write(json.dumps([row.step, row.values]).encode() + b"\n")
            self.rows += 1
        self._file.flush()


class WandbConnection:
    def __init__(self, request: Request) -> None:
        # If the user's own code uses W&B too, its service is not ours to share or to end.
        os.environ.pop("WANDB_SERVICE", None)
        import wandb

        wandb.teardown(exit_code=1)  # Whatever a failed connection has left.
        self._run = run = wandb.init(
            **request.options,
            id=request.run_id,
            resume="allow",
            dir=request.run_dir,
            config=request.config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", x_stats_pid=request.trainer_pid),
        )
        # W&B drops a row whose own step does not rise, as after a kill or within one of our steps.
        # So its step only counts rows, and the charts use ours.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        self.run_id, self._run_dir = request.run_id, Path(request.run_dir)
        if run.offline or run.disabled:
            folder = self._run_dir / "wandb"
            self.rows_stored = _wandb_rows_on_disk(folder, request.run_id, Path(run.dir).parent)
            self.address = f"{folder}, for `wandb sync`" if run.offline else "nowhere"
        else:
            run.log({}, commit=False)  # Until a first row is begun, a resumed run's step reads 0.
            self.rows_stored, self.address = run.step, run.url

    def send(self, rows: Sequence[Row], first_index: int) -> None:
        import wandb

        for index, row in enumerate(rows, first_index):
            values: Node = {}
            for name, v in row.values.items():
                with suppress(OSError):  # A picture that has gone must not hold the metrics up.
                    values[name] = wandb.Image(str(self._run_dir / v)) if isinstance(v, str) else v
            # Offline, the client would count from 0 again in each attempt.
            number = index if self._run.offline else None
            self._run.log({**values, "step": row.step}, step=number, commit=True)

    def finish(self, status: str) -> None:
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if status == "finished" else 1)


def _wandb_rows_on_disk(folder: Path, run_id: str, current: Path) -> int | None:
    """The client buffers its file, so a killed attempt has stored fewer rows than it was given."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = [path for path in folder.glob(f"*run-*-*/run-{run_id}.wandb") if path.parent != current]
    rows = 0
    for path in files:
        with suppress(Exception), path.open("rb") as file:  # What follows damage counts as lost.
            for record in map(Record.FromString, _leveldb_records(file)):
                if record.HasField("history"):
                    rows = max(rows, record.history.step.num + 1)
    # Without a file, the earlier attempts have been synced and cleaned away.
    return rows if files else None


def _leveldb_records(file: BinaryIO) -> Iterator[bytes]:
    """The whole records of a .wandb file. The client offers no reader."""
    header = struct.Struct("<IHB")  # A checksum, a length, and which part of a record follows.
    record, position = b"", header.size  # The file has a header of the same size.
    while block := file.read(2**15):
        while position + header.size <= len(block):
            _, length, part = header.unpack_from(block, position)
            position += header.size + length
            record += block[position - length : position]
            if part in (1, 4) and position <= len(block):  # The whole of it, or its last part.
                yield record
                record = b""
        position = 0


class MLflowConnection:
    rows_stored = None  # Its client buffers nothing.

    def __init__(self, request: Request) -> None:
        # The sender tries again, and knows when to give up.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        # Only a tracking_uri that names a folder gets such a store.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        name, experiment_name = request.options["name"], request.options["experiment"]
        self._client = client = MlflowClient(request.options["tracking_uri"])
        found = client.get_experiment_by_name(experiment_name)
        experiment = found.experiment_id if found else client.create_experiment(experiment_name)
        # Looked up by a tag, so that a kill just after creating the run cannot lead to a second.
        runs = client.search_runs([experiment], f"tags.`anyrank.id` = '{request.run_id}'")
        run = (
            runs[0]
            if runs
            else client.create_run(experiment, None, {"anyrank.id": request.run_id}, name)
        )
        self.run_id, self._run_dir = run.info.run_id, Path(request.run_dir)
        self.address = f"run {self.run_id} of the experiment {experiment_name}"
        self._is_folder = urlparse(client.tracking_uri).scheme in ("", "file")
        self._names = set(run.data.metrics)
        client.update_run(self.run_id, status="RUNNING", name=name)

        config, stored = _mlflow_texts(flatten(request.config)), run.data.params
        new = [Param(key, value) for key, value in config.items() if key not in stored]
        # MLflow never changes a parameter, but a run may resume with other settings.
        changed = {
            f"resumed.{key}": value
            for key, value in config.items()
            if stored.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        tags = [RunTag(*tag) for tag in _mlflow_texts(request.options["tags"] | changed).items()]
        client.log_batch(self.run_id, params=new, tags=tags, synchronous=True)

    def send(self, rows: Sequence[Row], first_index: int) -> None:
        from mlflow.entities import Metric

        values = [(row, name, value) for row in rows for name, value in row.values.items()]
        metrics = [
            Metric(self._metric_name(name), value, int(row.time * 1000), row.step)
            for row, name, value in values
            if not isinstance(value, str)
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)
        for step, name, path in ((row.step, n, v) for row, n, v in values if isinstance(v, str)):
            try:
                with Image.open(self._run_dir / path) as image:
                    self._client.log_image(
                        self.run_id, image, key=name, step=step, synchronous=True
                    )
            except Exception:  # Artifacts have a separate store, which must not hold metrics up.
                traceback.print_exc()

    def finish(self, status: str) -> None:
        self._client.set_terminated(
            self.run_id, status.upper() if status in ("finished", "failed") else "KILLED"
        )

    def _metric_name(self, name: str) -> str:
        name = _mlflow_name(name)
        # In a folder, a metric is a file, so `lr` and `lr/head` cannot both be names.
        if self._is_folder and name not in self._names:
            if any(name.startswith(f"{other}/") for other in self._names):
                name = name.replace("/", ".")
            elif any(other.startswith(f"{name}/") for other in self._names):
                name += "_"
            self._names.add(name)
        return name


def _mlflow_texts(values: Node) -> dict[str, str]:
    """MLflow takes values of up to 6,000 characters."""
    return {_mlflow_name(key): str(value)[:6000] for key, value in values.items()}


def _mlflow_name(name: str) -> str:
    """One name that MLflow refuses would cost the whole batch. It takes up to 250 characters."""
    parts = re.sub(r"[^/\w.\- :]", "_", str(name))[:250].split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:250]

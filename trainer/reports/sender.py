"""The process that follows a run's metrics.jsonl and pictures, and passes them to W&B or MLflow.

Its input is a line of JSON for the Request, and at the end the run's status. Its output is
messages for the run's log, each after its level.

A connection is one run in a tracker, and any call of it may fail or hang. `address` says where the
user finds the run, and `rows_stored` how many of the rows sent so far the tracker has.
"""

import json
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from select import select
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

import psutil
from filelock import FileLock
from PIL import Image

from ...general_util import redacted
from ...general_util.distributed.processes import STOP_SIGNALS
from ...general_util.logger import RedactedStream
from ..config import Node, flatten
from ..config.secrets import hidden
from ..runs.metrics import pictures_in
from ..runs.run_folder import METRICS
from .history import SPEEDS

_POLL_S, _MAX_RETRY_WAIT_S = 0.5, 60
_MAX_BATCH_ROWS = 200
Row = tuple[int, dict[str, float | str]]
"""A step and its values. A text is a picture's path in the run folder."""


class Request(NamedTuple):
    kind: str
    run_dir: str
    run_id: str
    config: Node
    options: Node
    close_timeout_s: float
    trainer_pid: int


def main() -> None:
    # SLURM signals every process of a job. The run saves first, and then closes its loggers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    pipe = open(0, "rb", buffering=0)  # noqa: SIM115 (a buffer would hide the status from select)
    request, messages = Request(*json.loads(pipe.readline())), os.dup(1)
    os.dup2(2, 1)  # What the client prints goes to its log file.
    hidden(request.options)  # The client's errors may quote the password in its address.
    sys.stdout = sys.stderr = cast(TextIO, RedactedStream(sys.stderr))
    status, levels_said = Future[str](), set()
    threading.Thread(target=_watch_trainer, args=[request, pipe, status], daemon=True).start()

    def say(level: str, text: str) -> None:
        """Once for each level, so that a long outage does not fill the run's log."""
        if level not in levels_said:
            levels_said.add(level)
            with suppress(OSError):
                os.write(messages, f"{level} {text}\n".encode(errors="replace"))

    # After a failure it starts over, and the ledger says what is left.
    wait_s, connect = 1, WandbConnection if request.kind == "wandb" else MLflowConnection
    while True:
        is_last_try = status.done()
        try:
            # The sender of a killed attempt may still be finishing.
            with FileLock(Path(request.run_dir, request.kind, "sender.lock")):
                connection = connect(request)
                say("info", f"logging to {connection.address}")
                return _send_all(request, connection, status)
        except Exception as error:
            traceback.print_exc()
            reason = " ".join(redacted(f"{type(error).__name__}: {error}").split())[:400]
            say("warning", f"cannot send metrics, but training goes on. {reason}")
        if is_last_try:
            sys.stderr.flush()
            kill_with_children(os.getpid())  # A client's exit handlers would wait for the server.
        wait([status], wait_s := min(2 * wait_s, _MAX_RETRY_WAIT_S))


def _watch_trainer(request: Request, pipe: BinaryIO, status: Future[str]) -> None:
    """Also ends this process in time, since a trainer that was killed cannot."""
    while not select([pipe], [], [], _POLL_S)[0] and os.getppid() == request.trainer_pid:
        pass
    os.set_blocking(pipe.fileno(), False)  # A loader's worker may keep it open.
    status.set_result((pipe.read() or b"interrupted").decode())
    time.sleep(request.close_timeout_s)
    kill_with_children(os.getpid())


def kill_with_children(pid: int) -> None:
    """W&B's client starts a service in a session of its own."""
    with suppress(psutil.Error):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.Error):
                process.kill()


def _send_all(
    request: Request, connection: "WandbConnection | MLflowConnection", status: Future[str]
) -> None:
    """The ledger has a line for each row that was sent, so resuming skips and repeats none."""
    folder = Path(request.run_dir)
    path = folder / request.kind / f"sent-{connection.run_id}.jsonl"
    with (folder / METRICS).open("rb") as metrics, path.open("a+b") as ledger:
        ledger.seek(0)
        sent = list(map(_key_of, islice(_whole_lines(ledger), connection.rows_stored)))
        ledger.truncate()  # The client has lost the rest.
        # The tracker may be ahead, if a kill came between sending a row and noting it.
        ledger.write(b"[-1, {}]\n" * ((connection.rows_stored or 0) - len(sent)))
        known = set(sent)
        while True:
            is_over = status.done()  # First, since rows may arrive until then.
            unsent = (row for row in _rows_in(folder, metrics) if _key_of(row) not in known)
            while rows := list(islice(unsent, _MAX_BATCH_ROWS)):
                connection.send(rows)
                ledger.writelines(json.dumps(row).encode() + b"\n" for row in rows)
                ledger.flush()
                known.update(map(_key_of, rows))
            if is_over:
                return connection.finish(status.result())
            wait([status], _POLL_S)


def _rows_in(folder: Path, metrics: BinaryIO) -> Iterator[Row]:
    """The lines that are new since the last call, and all pictures."""
    for line in _whole_lines(metrics):
        names = [name for name in line if name not in ("step", "epoch")]
        yield line["step"], {n: math.nan if line[n] is None else float(line[n]) for n in names}
    for picture in pictures_in(folder):
        yield picture.step, {picture.name: str(picture.path_in(Path()))}


def _whole_lines(file: BinaryIO) -> Iterator[Any]:
    """It stops before a line that is still being written, and passes over a damaged one."""
    while (text := file.readline()).endswith(b"\n"):
        with suppress(ValueError):
            yield json.loads(text)
    file.seek(-len(text), os.SEEK_CUR)


def _key_of(row: Row) -> int:
    """As text, NaN equals NaN. A step that is trained again never has the same speed."""
    step, values = row
    return hash(repr([step, *sorted(item for item in values.items() if item[0] not in SPEEDS)]))


class WandbConnection:
    def __init__(self, request: Request) -> None:
        # If the user's own code uses W&B too, its service is not ours to share or to end.
        os.environ.pop("WANDB_SERVICE", None)
        import wandb

        wandb.teardown(exit_code=1)  # Whatever a failed connection has left.
        self.run_id, self._run_dir = request.run_id, Path(request.run_dir)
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
        if run.offline or run.disabled:
            # A kill loses what the client has buffered, so each attempt writes the whole run anew.
            self.rows_stored = 0
            self.address = f"{self._run_dir}/wandb, for `wandb sync`" if run.offline else "nowhere"
        else:
            run.log({}, commit=False)  # Until a first row is begun, a resumed run's step reads 0.
            self.rows_stored, self.address = run.step, run.url

    def send(self, rows: list[Row]) -> None:
        import wandb

        for step, row in rows:
            paths = {name: self._run_dir / v for name, v in row.items() if isinstance(v, str)}
            pictures = {name: wandb.Image(str(path)) for name, path in paths.items()}
            self._run.log({**row, **pictures, "step": step})

    def finish(self, status: str) -> None:
        if status == "interrupted":
            self._run.mark_preempting()
        own, is_offline = Path(self._run.dir).parent, self._run.offline
        self._run.finish(exit_code=0 if status == "finished" else 1)
        # Now `wandb sync offline-run-*` can do without the earlier attempts.
        for folder in list(own.parent.glob(f"offline-run-*-{self.run_id}")):
            if is_offline and folder != own:
                folder.rename(folder.with_name(f"replaced-{folder.name}"))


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
        ours = request.run_id
        runs = client.search_runs([experiment], f"tags.`anyrank.id` = '{ours}'")
        run = runs[0] if runs else client.create_run(experiment, None, {"anyrank.id": ours}, name)
        self.run_id, self._run_dir = run.info.run_id, Path(request.run_dir)
        self.address = f"run {self.run_id} of the experiment {experiment_name}"
        self._is_folder = not re.match(r"(?!file:)[\w+]+:|databricks", client.tracking_uri)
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

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        values = [(step, name, value) for step, row in rows for name, value in row.items()]
        # In a folder, a metric is a file, so `lr` and `lr/head` cannot both be names.
        rate = "lr." if self._is_folder else "lr/"
        metrics = [
            Metric(_mlflow_name(re.sub("^lr/", rate, name)), value, time.time_ns() // 10**6, step)
            for step, name, value in values
            if not isinstance(value, str)
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)
        for step, name, path in (each for each in values if isinstance(each[2], str)):
            try:
                with Image.open(self._run_dir / str(path)) as image:
                    self._client.log_image(
                        self.run_id, image, key=name, step=step, synchronous=True
                    )
            except Exception:  # Artifacts have a separate store, which must not hold metrics up.
                traceback.print_exc()

    def finish(self, status: str) -> None:
        name = status.upper() if status in ("finished", "failed") else "KILLED"
        self._client.set_terminated(self.run_id, name)


def _mlflow_texts(values: Node) -> dict[str, str]:
    """MLflow takes values of up to 6,000 characters."""
    return {_mlflow_name(key): str(value)[:6000] for key, value in values.items()}


def _mlflow_name(name: str) -> str:
    """One name that MLflow refuses would cost the whole batch. It takes up to 250 characters."""
    parts = re.sub(r"[^/\w.\- :]", "_", str(name))[:250].split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:250]

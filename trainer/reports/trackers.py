"""The training process's side of an experiment tracker.

The tracker's client runs in a process of its own (sender.py), and reads the lines from a temporary
file. So it cannot make training wait, draw from its random generators or keep it from exiting.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ...general_util.errors import UserError
from ...general_util.files import write_json
from ...general_util.logger import get_child_logger
from ..config.schema import Node
from ..config.secrets import hidden
from ..runs.metrics import Picture
from ..runs.stored_run import find_run

log = get_child_logger("loggers")
_SENDER = f"from {__package__}.sender import main; main()"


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

    @property
    def folder(self) -> Path:
        return Path(self.run_dir, self.kind)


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


class Tracker:
    """The base of the loggers for W&B and MLflow. `options` are for the tracker's client."""

    def __init__(
        self,
        kind: str,
        run_dir: Path,
        start_step: int,
        config: Node,
        options: Node,
        timeout_s: float,
    ) -> None:
        if type(timeout_s) not in (int, float) or not 0 < timeout_s < math.inf:
            raise ValueError(f"close_timeout_s must be a number above 0, not {timeout_s!r}")
        self._kind, self._run_dir, self._timeout_s = kind, Path(run_dir).absolute(), timeout_s
        self._outer_error = sys.exception()
        (self._run_dir / kind).mkdir(parents=True, exist_ok=True)
        self._client_log = self._run_dir / kind / "client.log"
        # The logger's own settings are left out, since an address may hold a password.
        shared = {key: value for key, value in hidden(config).items() if key != "logger"}
        run = str(self._run_dir), _run_id(self._run_dir, kind), start_step
        self._start_sender(Request(kind, *run, shared, options, timeout_s, os.getpid()))

    def _start_sender(self, request: Request) -> None:
        with (
            tempfile.NamedTemporaryFile(prefix="anyrank-") as spool,
            self._client_log.open("ab") as errors,
        ):
            # Opened twice, so that the sender reads at a position of its own.
            self._spool = open(spool.name, "ab", buffering=0)  # noqa: SIM115
            self._write(request)
            self._sender = subprocess.Popen(
                [sys.executable, "-P", "-c", _SENDER],
                stdin=spool,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(_import_paths())},
                start_new_session=True,  # Ctrl-C is for the run, which then closes its loggers.
            )
        assert self._sender.stdout
        self._messages = self._sender.stdout
        os.set_blocking(self._messages.fileno(), False)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._send(Row.of_metrics(step, metrics))

    def log_image(self, step: int, name: str, _path: Path) -> None:
        self._send(Row.of_picture(Picture(step, name)))

    def _send(self, row: Row) -> None:
        self._write(row)
        self._show_messages()
        if not self._spool.closed and self._sender.poll() is not None:
            self._spool.close()
            log.warning(f"the {self._kind} client has died; see {self._client_log}.")

    def close(self) -> None:
        if self._messages.closed:
            return
        # Loggers are closed while an error unwinds, and before run.json says "finished".
        has_failed = sys.exception() not in (None, self._outer_error)
        self._write("failed" if has_failed else recorded_status(self._run_dir) or "finished")
        self._spool.close()
        try:
            self._sender.wait(self._timeout_s)
        except subprocess.TimeoutExpired:
            kill_family(self._sender.pid)
            with suppress(subprocess.TimeoutExpired):
                self._sender.wait(5)
        self._show_messages()
        self._messages.close()
        if self._sender.returncode != 0:
            log.warning(
                f"{self._kind} may lack some of this run's metrics; see {self._client_log}. "
                "They are all in metrics.jsonl, and resuming sends what is missing."
            )

    def _write(self, message: Request | Row | str) -> None:
        if self._spool.closed:
            return
        try:
            self._spool.write(json.dumps(message, default=str).encode() + b"\n")
        except OSError as error:
            self._spool.close()
            log.warning(f"{self._kind} gets no more metrics from this attempt: {error}")

    def _show_messages(self) -> None:
        for line in (self._messages.read() or b"").decode(errors="replace").splitlines():
            level, _, text = line.partition(" ")
            (log.warning if level == "warning" else log.info)(f"{self._kind}: {text}")


def recorded_status(run_dir: Path) -> str | None:
    """How the run ended, if run.json says so."""
    run = find_run(run_dir)
    return run.status if run and run.status != "running" else None


def require_package(module: str, needed_by: str, packages: str) -> None:
    """Checks without importing. A folder of that name, as W&B leaves behind, is no package."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise UserError(
            f"{needed_by} needs {module}, which is not installed.\n"
            f"Install it: pip install {packages}"
        )


def kill_family(pid: int) -> None:
    """W&B's client starts a service in a session of its own."""
    with suppress(psutil.Error):
        sender = psutil.Process(pid)
        for process in (*sender.children(recursive=True), sender):
            with suppress(psutil.Error):
                process.kill()


def _import_paths() -> list[str]:
    """train.py takes its checkout off sys.path, but the sender must import this very anyrank."""
    paths = [os.path.abspath(path) for path in sys.path]
    home = str(Path(str(sys.modules["anyrank"].__file__)).absolute().parents[1])
    return paths if home in paths else [home, *paths]


def _run_id(run_dir: Path, kind: str) -> str:
    """A folder keeps its id if it was only moved or restored in place. A copy gets another."""
    place = {"path": str(run_dir.resolve()), "inode": run_dir.stat().st_ino}
    path, run_id = run_dir / kind / "id.json", uuid.uuid4().hex[:16]
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if any(stored[key] == place[key] for key in place) and str(stored["id"]).isalnum():
            run_id = str(stored["id"])
    write_json(path, {"id": run_id, **place})
    return run_id

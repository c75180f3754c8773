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
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from ...general_util.errors import UserError
from ...general_util.files import write_json
from ...general_util.logger import get_child_logger
from ..config.schema import Node
from ..config.secrets import hidden
from ..runs.metrics import Picture
from ..runs.stored_run import open_run

log = get_child_logger("loggers")
_SENDER = f"from {__package__}.tracker_sender import main; main()"


@dataclass(frozen=True)
class Request:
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


@dataclass(frozen=True)
class Row:
    step: int
    values: dict[str, float | str]
    """A text is a picture's path in the run folder."""
    time: float


def row_of(picture: Picture) -> Row:
    return Row(picture.step, {picture.name: str(picture.path_in(Path()))}, time.time())


class Connection(Protocol):
    """One run in a tracker, opened from a Request. Any call may fail or hang."""

    address: str
    """Where the user finds the run."""
    run_id: str
    rows_stored: int | None
    """How many of the rows sent so far the tracker has. None: all of them."""

    def send(self, rows: Sequence[Row], first_index: int) -> None: ...

    def finish(self, status: str) -> None:
        """`status` is finished, interrupted or failed."""


class Tracker:
    def __init__(
        self,
        kind: str,
        run_dir: Path,
        start_step: int,
        config: Node,
        options: Node,
        close_timeout_s: float,
    ) -> None:
        if type(close_timeout_s) not in (int, float) or not 0 < close_timeout_s < math.inf:
            raise ValueError(f"close_timeout_s must be a number above 0, not {close_timeout_s!r}")
        self._kind, self._run_dir, self._timeout_s = kind, Path(run_dir).absolute(), close_timeout_s
        self._outer_error = sys.exception()
        (self._run_dir / kind).mkdir(parents=True, exist_ok=True)
        self._client_log = self._run_dir / kind / "client.log"
        # The logger's own settings stay here, since an address may hold a password.
        shared = {key: value for key, value in hidden(config).items() if key != "logger"}
        run_id = _run_id(self._run_dir, self._run_dir / kind / "id.json")
        request = Request(
            kind,
            str(self._run_dir),
            run_id,
            start_step,
            shared,
            options,
            close_timeout_s,
            os.getpid(),
        )
        self._start_sender(request)

    def _start_sender(self, request: Request) -> None:
        with ExitStack() as stack:
            # Opened twice, so that the sender reads at a position of its own.
            spool = stack.enter_context(tempfile.NamedTemporaryFile(prefix="anyrank-"))
            self._spool = open(spool.name, "ab", buffering=0)  # noqa: SIM115
            self._write(asdict(request))
            self._sender = subprocess.Popen(
                [sys.executable, "-P", "-c", _SENDER],
                stdin=spool,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._client_log.open("ab")),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(_import_paths())},
                start_new_session=True,  # Ctrl-C is for the run, which then closes its loggers.
            )
        assert self._sender.stdout
        self._messages = self._sender.stdout
        os.set_blocking(self._messages.fileno(), False)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        values = {name: math.nan if v is None else float(v) for name, v in metrics.items()}
        self._send(Row(step, {**values}, time.time()))

    def log_image(self, step: int, name: str, _path: Path) -> None:
        self._send(row_of(Picture(step, name)))

    def _send(self, row: Row) -> None:
        self._write(asdict(row))
        self._show_messages()
        if not self._spool.closed and self._sender.poll() is not None:
            self._spool.close()
            log.warning(f"the {self._kind} client has died; see {self._client_log}.")

    def close(self) -> None:
        if self._messages.closed:
            return
        self._write({"status": self._status()})
        self._spool.close()
        with suppress(subprocess.TimeoutExpired):
            self._sender.wait(self._timeout_s)
        if self._sender.returncode is None:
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

    def _write(self, message: dict[str, Any]) -> None:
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

    def _status(self) -> str:
        """Loggers are closed while an error unwinds, and before run.json says "finished"."""
        if sys.exception() not in (None, self._outer_error):
            return "failed"
        return recorded_status(self._run_dir) or "finished"


def recorded_status(run_dir: Path) -> str | None:
    """How the run ended, if run.json says so."""
    with suppress(UserError):
        if (status := open_run(run_dir).status) != "running":
            return status
    return None


def require(module: str, needed_by: str, packages: str) -> None:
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


def _run_id(run_dir: Path, path: Path) -> str:
    """A folder keeps its id if it was only moved or restored in place. A copy gets another."""
    place = {"path": str(run_dir.resolve()), "inode": run_dir.stat().st_ino}
    run_id = uuid.uuid4().hex[:16]
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if any(stored[key] == place[key] for key in place) and str(stored["id"]).isalnum():
            run_id = str(stored["id"])
    write_json(path, {"id": run_id, **place})
    return run_id

"""The built-in loggers. A logger lives on rank 0, and gets each line of metrics.jsonl.

The client of W&B or MLflow runs in a process of its own (reports/sender.py), which follows that
file. So it cannot make training wait, draw from its random generators or keep it from exiting.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..general_util import UserError, log, write_json
from .config import Node
from .config.secrets import hidden
from .reports import sender
from .runs import find_run

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


class TensorBoard:
    def __init__(self, run_dir: Path, start_step: int) -> None:
        _require_packages("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed attempt logged after its last checkpoint.
        purge_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=purge_step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_image(self, step: int, name: str, path: Path) -> None:
        with Image.open(path) as picture:
            self._writer.add_image(name, np.atleast_3d(np.array(picture)), step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class Tracker:
    """A logger that starts a sender, and shows its messages. `options` are for the client."""

    def __init__(
        self, kind: str, run_dir: Path, config: Node, options: Node, timeout: float
    ) -> None:
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise ValueError(f"close_timeout_s must be a number above 0, not {timeout!r}")
        self._run_dir, self._outer_error = Path(run_dir).absolute(), sys.exception()
        self._client_log = self._run_dir / kind / "client.log"
        self._client_log.parent.mkdir(parents=True, exist_ok=True)
        self._request = sender.Request(
            kind=kind,
            run_dir=str(self._run_dir),
            run_id=_run_id(self._run_dir, kind),
            # The logger's own settings are left out, since an address may hold a password.
            config={key: value for key, value in hidden(config).items() if key != "logger"},
            options=options,
            close_timeout_s=timeout,
            trainer_pid=os.getpid(),
        )

    @cached_property
    def _sender(self) -> Any:
        """It starts with the first line, when metrics.jsonl has lost those that will be redone."""
        # train.py takes its checkout off sys.path, but the sender must import this very anyrank.
        paths = [os.path.abspath(path) for path in sys.path]
        home = str(Path(str(sys.modules["anyrank"].__file__)).absolute().parents[1])
        import_path = os.pathsep.join(paths if home in paths else [home, *paths])
        with self._client_log.open("ab") as errors:
            process: Any = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {sender.__name__} import main; main()"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, "PYTHONPATH": import_path},
                start_new_session=True,  # Ctrl-C is for the run, which then closes its loggers.
            )
        os.set_blocking(process.stdout.fileno(), False)
        with suppress(BrokenPipeError):  # `close` says that it has died.
            process.stdin.write(json.dumps(self._request, default=str).encode() + b"\n")
        return process

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._show_messages()

    def close(self) -> None:
        if self._sender.stdout.closed:
            return
        # Loggers are closed while an error unwinds, and before run.json says "finished".
        run, has_failed = find_run(self._run_dir), sys.exception() not in (None, self._outer_error)
        status = run.status if run and run.status != "running" else "finished"
        with suppress(BrokenPipeError), self._sender.stdin as pipe:
            pipe.write(b"failed" if has_failed else status.encode())
        try:
            self._sender.wait(self._request.close_timeout_s)
        except subprocess.TimeoutExpired:
            sender.kill_with_children(self._sender.pid)
            with suppress(subprocess.TimeoutExpired):
                self._sender.wait(5)
        self._show_messages()
        self._sender.stdout.close()
        if self._sender.returncode != 0:
            log.warning(
                f"{self._request.kind} may lack some of this run's metrics; see {self._client_log}."
                " They are all in metrics.jsonl, and resuming sends what is missing."
            )

    def _show_messages(self) -> None:
        for line in (self._sender.stdout.read() or b"").decode(errors="replace").splitlines():
            level, _, text = line.partition(" ")
            (log.warning if level == "warning" else log.info)(f"{self._request.kind}: {text}")


class Wandb(Tracker):
    def __init__(
        self,
        run_dir: Path,
        start_step: int,
        config: Node,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
        close_timeout_s: float = 30,
    ) -> None:
        _require_packages("wandb", "wandb")
        if mode not in (None, "online", "offline", "disabled"):
            raise ValueError(f"mode must be online, offline or disabled, not {mode!r}")
        # W&B's client refuses these only when it connects, and the run would go on unlogged.
        if not isinstance(tags, list | None) or any(not 0 < len(str(t)) <= 64 for t in tags or ()):
            raise ValueError(f"tags must be a list of texts of 1 to 64 characters, not {tags!r}")
        project = str(project or os.environ.get("WANDB_PROJECT") or "anyrank")
        if len(project) > 128 or set(project) & set("/\\#?%:"):
            raise ValueError(
                f"project may have 128 characters, none of /\\#?%:, unlike {project!r}"
            )
        name = (os.environ.get("WANDB_NAME") or Path(run_dir).name) if name is None else name
        texts = {"project": project, "entity": entity, "name": name, "group": group, "mode": mode}
        options: Node = {key: str(value) for key, value in texts.items() if value is not None}
        options["tags"] = [str(tag) for tag in tags] if tags else None
        super().__init__("wandb", run_dir, config, options, close_timeout_s)


class MLflow(Tracker):
    def __init__(
        self,
        run_dir: Path,
        start_step: int,
        config: Node,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Node | None = None,
        close_timeout_s: float = 30,
    ) -> None:
        _require_packages("mlflow", "mlflow-skinny")
        uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "")
        if not uri or uri.startswith(_DATABASES):
            _require_packages("mlflow without a tracking server", "sqlalchemy", "alembic")
        if not isinstance(tags, dict | None):
            raise ValueError(f"tags must be a mapping, such as {{team:vision}}, not {tags!r}")
        options = {
            "tracking_uri": uri or None,
            "experiment": str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "anyrank"),
            "name": str(Path(run_dir).name if name is None else name),
            "tags": tags or {},
        }
        super().__init__("mlflow", run_dir, config, options, close_timeout_s)


def _require_packages(logger: str, *packages: str) -> None:
    """Checks without importing. A folder of that name, as W&B leaves behind, is no package."""
    for module in (package.removesuffix("-skinny") for package in packages):
        if not ((spec := importlib.util.find_spec(module)) and spec.origin):
            advice = f"Install it: pip install {' '.join(packages)}"
            raise UserError(f"logger={logger} needs {module}, which is not installed.\n{advice}")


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

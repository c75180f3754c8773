"""Sending metrics to MLflow."""

import os
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from PIL import Image

from ..config.identity import flatten
from ..config.schema import Node
from .trackers import Request, Row, Tracker, require_package

_ID_TAG = "anyrank.id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_MAX_NAME_LENGTH = 250
_MAX_VALUE_LENGTH = 6000
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The sender tries again, and knows when to give up.
    "MLFLOW_ALLOW_FILE_STORE": "true",  # Only a tracking_uri that names a folder gets one.
}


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
        require_package("mlflow", "logger=mlflow", "mlflow-skinny")
        uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "")
        if not uri or uri.startswith(_DATABASES):
            for module in ("sqlalchemy", "alembic"):
                require_package(
                    module, "logger=mlflow without a tracking server", "sqlalchemy alembic"
                )
        if not isinstance(tags, dict | None):
            raise ValueError(f"tags must be a mapping, such as {{team:vision}}, not {tags!r}")
        options = {
            "tracking_uri": uri or None,
            "experiment": str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "anyrank"),
            "name": str(Path(run_dir).name if name is None else name),
            "tags": tags or {},
        }
        super().__init__("mlflow", run_dir, start_step, config, options, close_timeout_s)


class MLflowConnection:
    def __init__(self, request: Request) -> None:
        for variable, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(variable, value)
        from mlflow import MlflowClient

        options = request.options
        self._client = client = MlflowClient(options["tracking_uri"])
        found = client.get_experiment_by_name(options["experiment"])
        experiment = (
            found.experiment_id if found else client.create_experiment(options["experiment"])
        )
        # Looked up by a tag, so that a kill just after creating the run cannot lead to a second.
        runs = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{request.run_id}'")
        tags = {_ID_TAG: request.run_id}
        run = runs[0] if runs else client.create_run(experiment, None, tags, options["name"])
        self.run_id: str = run.info.run_id
        self.rows_stored = None  # Its client buffers nothing.
        self._run_dir = Path(request.run_dir)
        self.address = f"run {self.run_id} of the experiment {options['experiment']}"
        self._is_folder = urlparse(client.tracking_uri).scheme in ("", "file")
        self._names = set(run.data.metrics)
        client.update_run(self.run_id, status="RUNNING", name=options["name"])
        self._send_config(request, run.data)

    def _send_config(self, request: Request, stored: Any) -> None:
        from mlflow.entities import Param, RunTag

        config = _as_texts(flatten(request.config))
        new = [Param(key, value) for key, value in config.items() if key not in stored.params]
        # MLflow never changes a parameter, but a run may resume with other settings.
        changed = {
            f"resumed.{key}": value
            for key, value in config.items()
            if stored.params.get(key, value) != value or f"resumed.{key}" in stored.tags
        }
        tags = _as_texts(request.options["tags"] | changed)
        self._client.log_batch(
            self.run_id, params=new, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True
        )

    def send(self, rows: Sequence[Row], first_index: int) -> None:
        from mlflow.entities import Metric

        values = [(row, name, value) for row in rows for name, value in row.values.items()]
        metrics = [
            Metric(self._metric_name(name), value, int(row.time * 1000), row.step)
            for row, name, value in values
            if not isinstance(value, str)
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)
        for row, name, value in values:
            if isinstance(value, str):
                self._send_picture(name, self._run_dir / value, row.step)

    def _send_picture(self, name: str, path: Path, step: int) -> None:
        try:
            with Image.open(path) as picture:
                self._client.log_image(self.run_id, picture, key=name, step=step, synchronous=True)
        except Exception:  # Artifacts have a store of their own, which must not hold metrics up.
            traceback.print_exc()

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.run_id, _STATUSES[status])

    def _metric_name(self, name: str) -> str:
        name = _valid_name(name)
        # In a folder, a metric is a file, so `lr` and `lr/head` cannot both be names.
        if self._is_folder and name not in self._names:
            if any(name.startswith(f"{other}/") for other in self._names):
                name = name.replace("/", ".")
            elif any(other.startswith(f"{name}/") for other in self._names):
                name += "_"
            self._names.add(name)
        return name


def _as_texts(values: Node) -> dict[str, str]:
    return {_valid_name(key): str(value)[:_MAX_VALUE_LENGTH] for key, value in values.items()}


def _valid_name(name: str) -> str:
    """One name that MLflow refuses would cost the whole batch."""
    parts = re.sub(r"[^/\w.\- :]", "_", str(name))[:_MAX_NAME_LENGTH].split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:_MAX_NAME_LENGTH]

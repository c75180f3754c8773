import json
import os
import socket

import pytest

from anyrank.trainer.config.job import Job
from anyrank.trainer.loop.observers import Loggers
from anyrank.trainer.runs.run_folder import read_history
from tests.support import config_of


@pytest.fixture
def dead_address():
    """Bound and never listening, so it refuses connections and nobody else can take it."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def clients_stay_on_loopback(monkeypatch, tmp_path, dead_address):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": dead_address,
        # Probing the machine includes asking a cloud's metadata server.
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_META": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": dead_address,
        **{f"WANDB_{name}_DIR": str(tmp_path / "client") for name in ("CONFIG", "CACHE", "DATA")},
        "NETRC": str(tmp_path / "netrc"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def open_logger(tmp_path):
    """The loggers of some overrides, as a run in tmp_path/run would build and call them."""
    opened, path = [], tmp_path / "run/metrics.jsonl"

    class LoggersOfRun(Loggers):
        def log(self, step, metrics):
            with path.open("a") as file:
                print(json.dumps({"step": step, **metrics}), file=file)
            super().log(step, metrics)

    def build(*overrides, start_step=0):
        job = Job("train", config_of(f"run_dir={path.parent}", *overrides))
        opened.append(LoggersOfRun(job, start_step))
        kept = [line for line in read_history(path.parent) if line["step"] <= start_step]
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in kept))
        return opened[-1]

    yield build
    for logger in opened:
        logger.close()

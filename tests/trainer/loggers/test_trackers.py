"""W&B offline and MLflow on a local store, with their real clients."""

import json
import math
import os
import random
import shutil
import socket
import struct
import time
from contextlib import suppress

import psutil
import pytest

from anyrank.general_util.distributed.processes import is_alive
from anyrank.trainer.runs.run_folder import read_history
from tests.support import REGRESSION, TRAIN, wait_until

pytestmark = pytest.mark.slow
PATIENT = ["logger.wandb.close_timeout_s=200", "logger.mlflow.close_timeout_s=200"]


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Overrides for both trackers. A folder is the store that mlflow-skinny can use alone."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return ["logger=[wandb,mlflow]", "logger.wandb.mode=offline", *PATIENT]


@pytest.fixture
def mlflow_runs(monkeypatch):
    """Each run in the store by its name, with its points as (step, name, value)."""

    def read():
        from mlflow import MlflowClient

        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
            client = MlflowClient()
        runs = client.search_runs([client.get_experiment_by_name("anyrank").experiment_id])
        found = {}
        for run in runs:
            histories = (client.get_metric_history(run.info.run_id, k) for k in run.data.metrics)
            points = [(m.step, m.key, m.value) for history in histories for m in history]
            found[run.info.run_name] = run, comparable(points)
        assert len(found) == len(runs)
        return found

    return read


def comparable(points):
    return sorted((step, name, repr(float(value))) for step, name, value in points)


def points_of(lines):
    return comparable(
        (line["step"], name, value)
        for line in lines
        for name, value in line.items()
        if name not in ("step", "epoch") and name[0] != "_"
    )


def without_speed(points):
    return [point for point in points if point[1] != "samples_per_s"]


def wandb_records(folder, run_id=None):
    """The records of the folder's run, oldest attempt first."""
    from wandb.proto.wandb_internal_pb2 import Record

    run_id = run_id or json.loads((folder / "wandb/id.json").read_text())["id"]
    for path in sorted(folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")):
        content, position, record = path.read_bytes(), 7, b""
        while position + 7 <= len(content):
            length, part = struct.unpack_from("<HB", content, position + 4)
            record += content[position + 7 : position + 7 + length]
            position += 7 + length
            if part in (1, 4) and position <= len(content):
                yield Record.FromString(record)
                record = b""
            if (left := -position % 2**15) < 7:
                position += left


def wandb_points(folder):
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in wandb_records(folder)
        if r.HasField("history")
    ]
    assert [row["_step"] for row in rows] == list(range(len(rows)))  # Or W&B would drop some.
    return points_of(rows)


def rows_sent(folder, kind):
    return sum(len(path.read_bytes().splitlines()) for path in folder.glob(f"{kind}/sent-*"))


@pytest.mark.cold  # W&B's own process leaves the group by which a warm one is killed.
def test_a_killed_run_stays_one_run_with_each_value_once_and_a_copy_is_another(
    both, mlflow_runs, spawn, train, tmp_path
):
    folder = tmp_path / "first"
    recipe = [*REGRESSION, "trainer.log_every=1", "trainer.batch_size=1", "scheduler=constant"]
    recipe += ["trainer.max_epochs=null", "trainer.max_steps=250", "trainer.checkpoint_every=50"]
    recipe += ["task=custom", "task._target_=pausing.loss", *both]
    (tmp_path / "pausing.py").write_text(
        "import itertools, os, time\n"
        "calls = itertools.count()\n"
        "def loss(outputs, targets):\n"
        "    if outputs.requires_grad and next(calls) == 230 and 'PAUSE' in os.environ:\n"
        "        open('paused', 'w').close()\n"
        "        time.sleep(300)\n"
        "    return {'loss': (outputs - targets).square().mean(1)}\n"
    )
    process = spawn(*TRAIN, *recipe, f"run_dir={folder}", PAUSE=1)
    wait_until(lambda: (tmp_path / "paused").exists() or process.popen.poll() is not None, 200)
    assert process.popen.poll() is None, process.output
    lines = len(read_history(folder))
    wait_until(lambda: rows_sent(folder, "wandb") == rows_sent(folder, "mlflow") == lines)
    process.kill()
    # A kill loses W&B's buffered blocks, unless its client has just written them.
    (stored,) = folder.glob("wandb/offline-run-*/*.wandb")
    os.truncate(stored, 2**15)
    assert 0 < len(wandb_points(folder)) < len(points_of(read_history(folder)))

    shutil.copytree(folder, tmp_path / "copy", symlinks=True)
    moved = folder.rename(tmp_path / "moved")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        train(*recipe, f"run_dir={moved}", "trainer.max_steps=260")
        train(*recipe, f"run_dir={tmp_path / 'copy'}")

    runs = mlflow_runs()
    assert runs.keys() == {"moved", "copy"}
    for name, (run, points) in runs.items():
        expected = points_of(read_history(tmp_path / name))
        for actual in (points, wandb_points(tmp_path / name)):
            assert without_speed(actual) == without_speed(expected)
            assert len(actual) == len(expected)
        assert run.info.status == "FINISHED"
        assert run.data.params["trainer.max_steps"] == "250"
    assert runs["moved"][0].data.tags["resumed.trainer.max_steps"] == "260"
    starts = [[r.run for r in wandb_records(tmp_path / n) if r.HasField("run")] for n in runs]
    assert len({run.run_id for attempts in starts for run in attempts}) == 2
    last = [r.run for r in wandb_records(moved) if r.HasField("run")][-1]
    config = {item.key: json.loads(item.value_json) for item in last.config.update}
    assert (config["trainer"]["max_steps"], last.project) == (260, "anyrank")
    assert "logger" not in config


@pytest.mark.extended
def test_odd_values_and_names_arrive_and_a_step_that_changes_is_sent_again(
    both, mlflow_runs, open_logger, tmp_path
):
    state = random.getstate()
    logger = open_logger(*both)
    logger.log(1, {"lr": 0.1, "train/loss": math.nan})
    logger.log(1, {"val/loss": math.inf, "lr/head": 0.2, "../mAP@50": 0.5})
    logger.log(2, {"train/loss": 2.0, "lr": 0.1})
    logger.close()
    assert random.getstate() == state
    with suppress(ZeroDivisionError):
        logger = open_logger(*both, start_step=1)
        logger.log(2, {"train/loss": 2.5, "lr": 0.1})
        try:
            raise ZeroDivisionError
        finally:
            logger.close()

    common = [(1, "lr", 0.1), (1, "train/loss", math.nan), (1, "val/loss", math.inf)]
    common += [(2, "lr", 0.1), (2, "train/loss", 2.5)]
    replaced = [(2, "lr", 0.1), (2, "train/loss", 2.0)]  # MLflow cannot delete them.
    [(run, points)] = mlflow_runs().values()
    assert points == comparable([*common, *replaced, (1, "lr.head", 0.2), (1, "_/mAP_50", 0.5)])
    assert (run.info.status, run.data.metrics["train/loss"]) == ("FAILED", 2.5)
    unchanged = [(1, "lr/head", 0.2), (1, "../mAP@50", 0.5)]
    assert wandb_points(tmp_path / "run") == comparable([*common, *unchanged])
    exits = [r.exit.exit_code for r in wandb_records(tmp_path / "run") if r.HasField("exit")]
    assert exits == [1]
    [earlier] = tmp_path.glob("run/wandb/replaced-offline-run-*/run-*.wandb")
    assert b"train/loss" in earlier.read_bytes()


@pytest.mark.parametrize("server", ["dead", "hanging"])
def test_a_tracker_that_is_down_neither_stalls_nor_outlives_the_run(
    server, dead_address, open_logger, monkeypatch, capsys, tmp_path
):
    before = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as hanging:
        address = f"http://127.0.0.1:{hanging.getsockname()[1]}"
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, address if server == "hanging" else dead_address)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        limits = [f"logger.{kind}.close_timeout_s=1" for kind in ("wandb", "mlflow")]
        logger = open_logger("logger=[wandb,mlflow]", *limits)
        logger.log(0, {"train/loss": 1.0})
        hanging.settimeout(200)
        callers = [hanging.accept()[0] for _ in range(2 if server == "hanging" else 0)]
        if server == "dead":
            wait_until(lambda: "refused" in (tmp_path / "run/mlflow/client.log").read_text(), 200)
        family = set(psutil.Process().children(recursive=True)) - before
        started = time.monotonic()
        for step in range(1, 2_000):
            logger.log(step, {"train/loss": 1 / step})
        logger.close()
        assert time.monotonic() - started < 60  # The clients' own limits are minutes.
        for caller in callers:
            caller.close()
    output = capsys.readouterr().out
    assert "wandb may lack some" in output and "mlflow may lack some" in output
    assert ("mlflow: cannot send metrics" in output) == (server == "dead")
    assert len(family) >= 2
    wait_until(lambda: not any(is_alive(process.pid) for process in family))


def test_what_a_store_missed_while_it_was_down_is_sent_when_it_is_back(
    both, mlflow_runs, open_logger, tmp_path
):
    (tmp_path / "store").touch()
    (tmp_path / "run").mkdir()
    earlier = [{"step": step, "epoch": 1, "train/loss": step / 2} for step in (1, 2, 3)]
    (tmp_path / "run/metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in earlier))
    logger = open_logger("logger=mlflow", PATIENT[1], start_step=2)
    logger.log(3, {"train/loss": 7.0})
    wait_until(lambda: "Traceback" in (tmp_path / "run/mlflow/client.log").read_text(), 200)
    (tmp_path / "store").unlink()
    logger.log(4, {"train/loss": 8.0})
    logger.close()
    [(_, points)] = mlflow_runs().values()
    assert [(step, float(value)) for step, _, value in points] == [(1, 0.5), (2, 1), (3, 7), (4, 8)]

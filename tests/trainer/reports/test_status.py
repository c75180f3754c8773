"""`anyrank status`, and what reports make of queued jobs and of named held-out sets."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from anyrank.general_util.errors import UserError
from anyrank.trainer.commands.halving import may_have_validation
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.reports.status import status
from anyrank.trainer.runs.run_folder import record_queued
from anyrank.trainer.runs.stored_run import open_run
from tests.support import ANYRANK, ROOT, SMOOTH, TRAIN, config_of, snapshot, wait_until

HOLD_LOCK = """import fcntl, sys
fcntl.lockf(file := open(sys.argv[1], "a"), fcntl.LOCK_EX); print(flush=True); input()"""


def rows_of(text):
    return {row[0]: row[1:] for row in (re.split("  +", line) for line in text.splitlines()[4:])}


def test_each_job_has_its_state_and_nothing_is_written_or_imported(sweep, write_run):
    attempts = [{"start_step": 10, "seconds": 20.0}]
    lines = [{"step": 40, "train/loss": 0.7, "samples_per_s": 1280.0}]
    going = {"status": "running", "step": 20, "attempts": attempts, "history": lines}
    live, done = write_run(name="live", **going), write_run(name="done", acc=0.9)
    write_run(name="gone", **going)
    write_run(name="failed", status="failed", step=5, format_version=3, error="no\x1b[2J\nmore")
    (write_run(name="torn") / "run.json").write_text("{")
    record_queued(sweep / "waiting", open_run(done).config)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK, live / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        before = snapshot(sweep)
        command = [sys.executable, "-X", "importtime", *ANYRANK[1:], "status", sweep]
        shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
        holder.kill()
    assert not re.search(r"\| +(torch|hydra)$", shown.stderr, re.M)
    assert snapshot(sweep) == before
    rows = rows_of(shown.stdout)
    assert rows["live"] == ["running", "40/100 40%", "1,280", "0:02:00", "val/acc 0.5"]
    assert rows["gone"] == ["dead", "40/100 40%", "–", "–", "val/acc 0.5"]
    assert rows["done"] == ["finished", "100/100 100%", "–", "–", "val/acc 0.9"]
    assert (rows["failed"][0], rows["failed"][-1]) == ("failed", "no\\x1b[2J")
    assert (rows["torn"][0], rows["waiting"][0]) == ("unreadable", "queued")


def test_the_json_is_one_line(sweep, write_run, capsys):
    folder = write_run(status="pruned", step=33)
    status([sweep], as_json=True)
    (line,) = capsys.readouterr().out.splitlines()
    assert json.loads(line) == [
        {"path": str(folder), "status": "pruned", "step": 33, "total_steps": 100}
    ]


def test_a_folder_without_runs_is_refused(sweep):
    with pytest.raises(UserError, match="found no runs"):
        status([sweep])


def test_watch_redraws_in_place_within_the_window(sweep, write_run):
    for _ in range(20):
        write_run()
    near, far = pty.openpty()
    env, seen = os.environ | {"LINES": "10", "COLUMNS": "30"}, bytearray()
    watcher = subprocess.Popen(
        [*ANYRANK, "status", sweep, "--watch"],
        cwd=ROOT,
        stdout=far,
        env=env,
        # Tests that a shell has started in the background inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def has_shown(pattern):
        while select.select([near], [], [], 0)[0]:
            seen.extend(os.read(near, 4096))
        return re.search(pattern, seen, re.S)

    try:
        wait_until(lambda: has_shown(rb"\x1b\[J"), 30)
        write_run(name="z", status="running")
        frame = wait_until(lambda: has_shown(rb"\x1b\[9F(21 jobs.*?)\x1b\[J"), 30)[1].decode()
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 0
    finally:
        watcher.kill()
        os.close(near)
        os.close(far)
    lines = frame.replace("\x1b[K", "").splitlines()
    assert (len(lines), lines[4].split()[:2], lines[-1]) == (9, ["z", "dead"], "and 17 more")
    assert max(map(len, lines)) < 30


@pytest.mark.slow
def test_a_job_in_slurms_queue_shows_until_it_is_cancelled(spawn, cluster):
    held = ["dist=slurm", "dist.sbatch={hold:true}", "dist.wait=false"]
    spawn(*TRAIN, "-m", *SMOOTH, *held, "seed=0,1", "run_dir=s", **cluster.env).finish()
    first, second = sorted(cluster.ask("squeue", "-h", "-o", "%i").split(), key=int)
    cluster.ask("scancel", first)
    rows = list(rows_of(spawn(*ANYRANK, "status", "s", **cluster.env).finish()).values())
    assert rows[0][:2] == ["dead", first]
    assert rows[1] == ["queued", second, "JobHeldUser"]


def test_a_report_counts_a_queued_job_in_its_group(sweep, write_run, reported):
    config = open_run(write_run({"trainer.approximate": False})).config
    record_queued(sweep / "next", config | {"seed": 1})
    text, (row,) = reported()
    assert text.startswith("2 runs in 1 group: 1 queued, 1 finished")
    assert (row["n"], row["remarks"]) == ("1", "1 queued")


@pytest.mark.parametrize(("split", "named"), [("val", "val/recall/loss"), ("test", None)])
def test_runs_are_ranked_on_a_named_set(write_run, reported, split, named):
    for rate, loss in ((0.1, 2.0), (0.2, 1.0)):
        metrics = {f"{split}/recall/loss": loss, f"{split}/recall/count": 9}
        metrics[f"{split}/web/loss"] = -loss
        goal = {"optimized_metric": named, "optimized_mode": named and "min"}
        write_run({"optimizer.lr": rate}, metrics=metrics, **goal)
    text, rows = reported()
    assert f"Ranked on {split}/recall/loss, lower is better" in text
    assert [row["optimizer.lr"] for row in rows] == ["0.2", "0.1"]
    assert "count" not in text


def test_named_sets_count_as_validation():
    settings = check_config(config_of("data=custom", "data.train._target_=zoo.Noisy"))
    assert not may_have_validation(settings)
    settings.data.val["web"] = {"_target_": "zoo.Noisy"}
    assert may_have_validation(settings)

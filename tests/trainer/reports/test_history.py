import json
import os
import resource
import subprocess
import sys

import pytest

from anyrank.trainer.reports.history import read_curves
from tests.support import ROOT

MEASURED_REPORT = """
import pathlib, sys
from anyrank.trainer.reports.report import report
print(report([pathlib.Path(sys.argv[1])], None, at="best"))
"""


@pytest.mark.extended
def test_a_million_lines_take_bounded_memory(write_run, sweep):
    length = {"step": 10**6, "total_steps": 10**6, "steps_per_epoch": 10**5}
    scores = {"metrics": {"val/acc": 0.1, "test/acc": 10}, "best_step": 700_000, "best_value": 0.7}
    run = write_run(**length, **scores)
    with (run / "metrics.jsonl").open("w") as file:
        for epoch in range(1, 11):
            steps = range((epoch - 1) * 10**5 + 1, epoch * 10**5 + 1)
            file.writelines(f'{{"step": {s}, "train/loss": {s}, "lr": 0.001234}}\n' for s in steps)
            print(json.dumps({"step": steps[-1], "val/acc": 0.7, "test/acc": epoch}), file=file)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    command = [sys.executable, "-c", MEASURED_REPORT, sweep]
    text = subprocess.check_output(command, cwd=ROOT, preexec_fn=limit, timeout=200, text=True)
    assert "7.0000" in text
    assert "logs are sampled" in (sweep / "report.html").read_text()
    curves = read_curves(run)
    assert curves["test/acc"] == [(epoch * 10**5, epoch) for epoch in range(1, 11)]
    assert len(curves["train/loss"]) < 200_000
    assert (curves["train/loss"][0], curves["train/loss"][-1]) == ((1, 1), (10**6, 10**6))


def test_no_bad_run_stops_a_report(write_run, reported, sweep):
    write_run(history=[{"step": 1, "train/loss": 1, **{f"m{n}": n for n in range(5000)}}])
    for seed, name in enumerate(["metrics.jsonl", "config.yaml", ".lock"], 1):
        path = write_run({"seed": seed}) / name
        path.unlink(missing_ok=True)
        os.mkfifo(path)
    with (write_run({"seed": 4}) / "metrics.jsonl").open("wb") as file:
        file.write(b'{"step": 1, "a": ' + b"[" * 100_000 + b'\n{"step": 2, "b": "\xff"}\n')
        file.truncate(2**28)  # One endless line, which takes no room on the disk.
    write_run({"seed": 5}, attempts=[3, {"git_commit": [], "git_diff": "/"}])
    write_run({"seed": 6}, metrics={"val/acc": 10**400})
    text, [row] = reported()
    assert row["n"] == "4" and "3 unreadable" in text
    assert (sweep / "report.html").stat().st_size < 100_000

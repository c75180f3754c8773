import json
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.report import report, sweep_table

ROOT = Path(anyrank.__file__).parent.parent


def page_data(folder):
    text = (folder / "report.html").read_text()
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def test_each_run_is_found_once(write_run, sweep, tmp_path):
    run = write_run(name="deep/down/a")
    write_run(name="deep/down/a/copy")
    write_run({"seed": 1})
    (sweep / "link").symlink_to(run)
    (sweep / "loop").symlink_to(sweep)
    assert report([sweep, sweep / "deep", run], tmp_path).startswith("2 runs in 1 group")


def test_files_go_beside_a_sweep_but_never_into_a_run(write_run, sweep, tmp_path, monkeypatch):
    run = write_run()
    monkeypatch.chdir(tmp_path)
    for folders, output, place in [
        ([sweep], None, sweep),
        ([run], None, tmp_path),
        ([sweep, run], None, tmp_path),
        ([run], tmp_path / "new/folder", tmp_path / "new/folder"),
    ]:
        text = report(folders, output)
        assert text.endswith(f"Wrote {place}/report.html\nWrote {place}/report.csv")
        assert (place / "report.html").is_file()
    assert not list(run.glob("report.*"))


def test_mistaken_folders_are_explained(write_run, sweep):
    with pytest.raises(UserError, match="found no runs"):
        report([sweep], None)
    with pytest.raises(UserError, match="typo is not a folder"):
        report([sweep / "typo"], None)
    with pytest.raises(UserError, match=r"(?s)cannot write.*--output"):
        report([sweep], write_run() / "run.json")


def test_unfinished_runs_are_shown_and_never_averaged(write_run, reported):
    write_run(acc=0.9)
    write_run({"seed": 1}, status="failed", step=3, error="Out of memory\nTraceback: secret")
    write_run({"seed": 2}, status="interrupted", step=40)
    write_run({"seed": 3}, status="running")
    text, [row] = reported()
    assert (row["n"], row["val/acc mean"]) == ("1", "0.9")
    assert row["remarks"] == "1 failed, 1 interrupted, 1 killed"
    assert "run1: failed (at step 3 of 100: Out of memory)" in text
    assert "Traceback" not in text


@pytest.mark.slow
def test_a_run_is_running_only_while_its_process_lives(write_run):
    run = write_run(status="running")
    code = (
        "import pathlib, sys; from anyrank.trainer.runs.run_folder import claim\n"
        "with claim(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, run], cwd=ROOT, **pipes) as holder:
        try:
            assert select.select([holder.stdout], [], [], 30)[0]
            assert "run0: running" in sweep_table([run])
        finally:
            holder.kill()
    assert "run0: killed" in sweep_table([run])


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("run.json", "{", "cannot read run.json"),
        ("run.json", '{"format_version": 99}', "Upgrade anyrank"),
        ("run.json", '{"status": "finished", "metrics": {"val/acc": "x"}}', "not a number"),
        (
            "run.json",
            '{"status": "failed", "metrics": {}, "error": [1]}',
            "error has the wrong type",
        ),
        ("config.yaml", "a: [", "cannot read config.yaml"),
        ("config.yaml", "a: &a {b: *a}", "cannot read config.yaml"),
    ],
)
def test_an_unreadable_run_is_listed_with_the_reason(
    write_run, reported, sweep, file, content, reason
):
    write_run()
    (write_run(name="broken") / file).write_text(content)
    text, [row] = reported()
    assert row["n"] == "1"
    assert re.search(f"broken: unreadable .*{reason}", text)
    assert reason in (sweep / "report.html").read_text()


def test_a_report_of_nothing_but_unreadable_runs_is_still_written(write_run, reported):
    (write_run() / "config.yaml").unlink()
    text, rows = reported()
    assert "1 unreadable" in text
    assert rows == []


def test_a_sweeps_table_covers_exactly_its_folders_and_writes_nothing(write_run, sweep):
    run = write_run()
    write_run(name="stranger")
    early = write_run({"seed": 1})
    (early / "run.json").write_text('{"status": "failed", "step": 0, "metrics": {}, "error": "x"}')
    before = sorted(sweep.rglob("*"))
    text = sweep_table([run, early, sweep / "waiting"])
    assert text.startswith("3 runs in 1 group: 1 finished, 1 failed, 1 not started")
    assert "waiting: not started" in text
    assert sorted(sweep.rglob("*")) == before


def test_no_control_character_reaches_the_terminal(write_run, reported):
    nasty = "a\x1b[2J\x07\x9b\u202eb"
    write_run({"model.tag": nasty + "\n"}, metrics={"val/acc": 1, nasty: 1})
    write_run(name=nasty + "\udcff", status="failed", error=nasty)
    text, _ = reported()
    assert text.replace("\n", "").isprintable()
    assert r"a\x1b[2J" in text


def test_formulas_are_disarmed_and_negative_numbers_are_not(write_run, reported):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1"]
    for value in [*formulas, -1e-05]:
        write_run({"model.tag": value}, metrics={"val/acc": -0.5, "=B2": 1})
    _, rows = reported()
    assert [row["model.tag"] for row in rows] == [*(f"'{text}" for text in formulas), "-1e-05"]
    assert rows[0]["val/acc mean"] == "-0.5"
    assert "'=B2 mean" in rows[0]


def test_long_curves_are_thinned_and_keep_their_ends(write_run, reported, sweep):
    junk = [{"step": "x", "train/loss": 1}, {"step": 9, "lr": None, "val/loss": float("nan")}]
    write_run(history=[*({"step": s, "train/loss": 2 * s} for s in range(1, 5001)), *junk])
    reported()
    [(name, curve)] = page_data(sweep)["runs"][0]["curves"].items()
    assert name == "train/loss"
    assert len(curve) <= 300
    assert (curve[0], curve[-1]) == ([1, 2], [5000, 10000])
    assert all(abs(value - 2 * step) <= 1 for step, value in curve)


def test_each_group_gets_a_curve_before_any_gets_two(write_run, reported, sweep, monkeypatch):
    for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        run = write_run({"optimizer.lr": lr, "seed": seed}, history=[{"step": 1, "lr": lr}])
    size = (run / "metrics.jsonl").stat().st_size
    monkeypatch.setattr("anyrank.trainer.reports.report._HISTORY_BUDGET_BYTES", size)
    reported()
    assert [run["group"] for run in page_data(sweep)["runs"]] == [0, 1]
    assert "Curves left out: 2 runs" in (sweep / "report.html").read_text()


@pytest.mark.slow
def test_reports_import_neither_torch_nor_matplotlib():
    code = (
        "import sys; from anyrank.trainer.reports import diff, report, status\n"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=60)

"""Sweeps that finish."""

import re
import shlex

import pytest
import yaml

from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    INTERRUPTED,
    ROOT,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    assert_three_finished_runs,
    deepspeed,
    extended,
    snapshot,
    torchrun,
    wait_until,
)

pytestmark = pytest.mark.slow


def runs_in(folder):
    return [open_run(path.parent) for path in sorted(folder.glob("*/run.json"))]


@pytest.mark.parametrize(
    "launcher", ["torchrun", extended("deepspeed"), extended("submitit_local")]
)
def test_each_job_runs_once_under_a_launcher(spawn, tmp_path, launcher):
    command = {
        "torchrun": [*torchrun("--nproc-per-node=2"), ROOT / "train.py"],
        "deepspeed": [*deepspeed(2), ROOT / "train.py"],
        "submitit_local": [
            *TRAIN,
            "hydra/launcher=submitit_local",
            "hydra.launcher.tasks_per_node=2",
        ],
    }
    spawn(*command[launcher], "seed=0,1,2", "-m", *SMOOTH).finish()
    (folder,) = (tmp_path / "outputs").iterdir()
    engine = "deepspeed" if launcher == "deepspeed" else "ddp"
    assert_three_finished_runs(folder, world_size=2, engine=engine)


@pytest.mark.extended
def test_a_failure_on_rank_1_under_hydras_launcher_shows_in_the_exit_status(spawn, tmp_path):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    spawn(*TRAIN, "-m", *SMOOTH, *TRIPWIRE, *launcher, "run_dir=s", TRIP="1 2 raise").finish(1)
    assert [run.status for run in runs_in(tmp_path / "s")] == ["failed"]


def test_a_killed_job_stops_no_other_and_is_retried(spawn, tmp_path):
    sweep = [*TRAIN, "-m", *SMOOTH, *TRIPWIRE, "trainer.max_steps=4,2", "run_dir=s"]
    output = spawn(*sweep, TRIP="0 8 SIGKILL").finish(1)
    assert "SIGKILL" in output.rpartition("Job 2 of 2")[2]
    short, long = runs_in(tmp_path / "s")
    assert (short.status, long.status) == ("finished", "failed")
    before = snapshot(short.path)
    spawn(*sweep).finish()
    assert [run.status for run in runs_in(tmp_path / "s")] == ["finished"] * 2
    assert snapshot(short.path) == before


def test_a_signal_ends_the_sweep_and_the_same_command_extends_its_runs(spawn, tmp_path):
    sweep = [*TRAIN, "-m", *SMOOTH, "scheduler=constant", "seed=0,1"]
    folder = tmp_path / "it's a,b $(c)"
    process = spawn(*sweep, f'hydra.sweep.dir="{folder.name}"', "trainer.max_epochs=100000")
    wait_until(lambda: list(folder.glob("*/checkpoints/step-*")))
    process.popen.terminate()
    pasted = re.search("Run it again with (.*)", process.finish(INTERRUPTED, seconds=30))[1]
    (first,) = runs_in(folder)
    assert first.status == "interrupted"
    longer = [*sweep, f"trainer.max_epochs={first.record['epoch'] + 1}"]
    output = spawn("sh", "-c", f"{shlex.join(longer)} {pasted}").finish()
    assert [len(run.record["attempts"]) for run in runs_in(folder)] == [2, 1]
    assert shlex.split(re.search("compare them with: (.*)", output)[1])[2:] == [str(folder)]


@pytest.mark.extended
def test_a_sweep_outlives_the_reader_of_its_output(spawn, tmp_path):
    sweep = shlex.join([*TRAIN, "-m", *SMOOTH, "seed=0,1,2", "run_dir=s"])
    output = spawn("bash", "-o", "pipefail", "-c", f"{sweep} | head -1").finish()
    assert len(output.splitlines()) == 1
    assert_three_finished_runs(tmp_path / "s", world_size=1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("trainer.log_every=1,0", "trainer.log_every must be at least 1"),
        extended("scheduler=constant,cosin", "Did you mean cosine?"),
    ],
)
def test_a_bad_value_is_refused_before_any_job_runs(spawn, tmp_path, values, message):
    assert message in spawn(*TRAIN, "-m", *SMOOTH, values, "run_dir=s").finish(2)
    assert runs_in(tmp_path / "s") == []


def test_optuna_gets_the_optimized_metric(spawn, tmp_path):
    pytest.importorskip("optuna")
    example = ["-cd", ROOT / "docs/examples/conf", "experiment=search", "hydra.sweeper.n_trials=2"]
    assert "Best parameters" in spawn(*TRAIN, "-m", *SMOOTH, *example, "run_dir=s").finish()
    runs = runs_in(tmp_path / "s")
    best = yaml.safe_load((tmp_path / "s/optimization_results.yaml").read_text())
    assert len(runs) == 2
    assert best["best_value"] == min(run.metrics["val/loss"] for run in runs)

"""Several of a sweep's jobs at a time."""

import json
import os
import re
import signal
import sys

import pytest
import yaml

from anyrank.general_util.distributed.processes import count_cores
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.launch import parallel
from anyrank.trainer.launch.fork_server import OutputFile
from anyrank.trainer.launch.parallel import Slot, divide_machine
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    INTERRUPTED,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    assert_identical,
    config_of,
    wait_until,
)

SWEEP = [*TRAIN, "-m", *SMOOTH, "run_dir=s"]
MEETING = "+callbacks.meeting._target_=sweeping.Meeting"
two_cores = pytest.mark.skipif(
    count_cores()[0] < 2 or sys.platform != "linux", reason="needs two cores, on Linux"
)


def runs_in(folder):
    return [open_run(path.parent) for path in sorted(folder.glob("*/run.json"))]


def seen_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/seen-0.json"))]


@pytest.mark.parametrize(
    ("overrides", "ranks", "gpus", "asked", "expected"),
    [
        ("", 1, [], None, [(4, range(8), [])]),
        ("", 1, [], 2, [(2, range(4), []), (2, range(4, 8), [])]),
        ("trainer.threads=2", 2, [], 4, [(2, range(4), []), (2, range(4, 8), [])]),
        ("", 1, [0, 2], None, [(2, range(4), [0]), (2, range(4, 8), [2])]),
        ("", 2, [0, 1, 2, 3, 4], 4, [(2, range(4), [0, 1]), (2, range(4, 8), [2, 3])]),
        ("trainer.device=cpu", 1, [0, 1], None, [(4, range(8), [])]),
        ("trainer.device=cuda:1", 1, [0, 1], 2, [(4, range(8), [0, 1])]),
        ("engine=data_parallel", 1, [0, 1], 2, [(4, range(8), [0, 1])]),
    ],
)
def test_no_gpu_or_core_is_given_out_twice(monkeypatch, overrides, ranks, gpus, asked, expected):
    monkeypatch.setattr(parallel, "count_cores", lambda: (8, 4))
    monkeypatch.setattr(parallel, "_core_of", lambda cpu: cpu // 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    jobs = [(check_config(config_of(*overrides.split())), ranks)] * 9
    slots = [Slot(cores, list(cpus), given) for cores, cpus, given in expected]
    assert divide_machine(jobs, asked, gpus) == slots


def test_a_slots_gpus_are_among_those_that_the_user_has_made_visible():
    variables = Slot(4, [], [1, 2]).variables(2, {"CUDA_VISIBLE_DEVICES": "7,GPU-5f,3"})
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["OMP_NUM_THREADS"]) == ("GPU-5f,3", "2")


def test_only_whole_lines_are_relayed_and_a_bar_leaves_its_last_state(tmp_path):
    (tmp_path / "out").write_text("10%\r99%\r\nhalf a")
    file = OutputFile(tmp_path / "out")
    assert (list(file.new_lines()), list(file.new_lines(has_ended=True))) == (["99%"], ["half a"])


def test_the_keys_of_a_sweep_are_refused_in_a_single_run(train):
    with pytest.raises(UserError, match="parallel has no effect on a single run"):
        train(*SMOOTH, "sweep.parallel=2")


@two_cores
@pytest.mark.slow
def test_jobs_run_at_once_on_cores_of_their_own_with_the_bits_of_one_alone(
    spawn, tmp_path, reference
):
    output = spawn(*SWEEP, MEETING, "seed=0,1,2", "sweep.parallel=2", OMP_NUM_THREADS=None).finish()
    first, second, third = seen_in(tmp_path / "s")
    assert not set(first["cpus"]) & set(second["cpus"])
    assert first["threads"] + second["threads"] <= count_cores()[0]
    assert third["began"] > min(first["ended"], second["ended"])
    for seed, run in enumerate(runs_in(tmp_path / "s")):
        assert f"\n[{seed + 1}] one whole line of seed {seed}\n" in output
        threads = f"trainer.threads={first['threads']}"
        assert_identical(run.path, reference(*SMOOTH, f"seed={seed}", threads))


@pytest.mark.slow
@pytest.mark.extended
def test_jobs_that_need_every_core_take_turns(spawn, tmp_path):
    threads = f"trainer.threads={count_cores()[0]}"
    output = spawn(*SWEEP, "seed=0,1", "sweep.parallel=2", threads).finish()
    assert "sweep.parallel=2 is not reached" in output
    assert output.index("Finished at") < output.index("Job 2 of 2")


@two_cores
@pytest.mark.slow
def test_a_crash_spares_the_other_jobs(spawn, tmp_path):
    crashing = [MEETING, "+callbacks.accident._target_=sweeping.Accident", "sweep.parallel=2"]
    output = spawn(*SWEEP, *crashing, "seed=0,1,2", ACCIDENT="seed-1 1 SIGKILL").finish(1)
    assert [run.status for run in runs_in(tmp_path / "s")] == ["finished", "failed", "finished"]
    assert "\n[2] error: the run was killed by SIGKILL" in output


@two_cores
@pytest.mark.slow
@pytest.mark.parametrize("whom", ["group", pytest.param("sweep", marks=pytest.mark.extended)])
def test_ctrl_c_saves_every_running_job_and_starts_no_other(spawn, tmp_path, reference, whom):
    long = [*SMOOTH, *TRIPWIRE, "trainer.max_epochs=3", "trainer.log_every=1", "trainer.threads=1"]
    sweep = [*TRAIN, "-m", *long, "seed=0,1,2", "sweep.parallel=2", "run_dir=s"]
    process = spawn(*sweep, STEP_S=0.3)
    wait_until(lambda: len(set(re.findall(r"\[(\d)\] epoch", process.output))) == 2)
    (os.killpg if whom == "group" else os.kill)(process.popen.pid, signal.SIGINT)
    assert "2 interrupted, 1 queued" in process.finish(INTERRUPTED, seconds=60)
    assert all(run.record["checkpoint_step"] for run in runs_in(tmp_path / "s"))
    wait_until(lambda: not process.family(), 30)
    if whom == "sweep":
        spawn(*sweep).finish()
        assert_identical(runs_in(tmp_path / "s")[1].path, reference(*long, "seed=1"))


@two_cores
@pytest.mark.slow
@pytest.mark.extended
def test_optunas_trials_run_at_once_and_a_failed_one_does_not_end_the_search(spawn, tmp_path):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=2", "hydra.sweeper.n_trials=3"]
    search += ["optimizer.lr=interval(0.01,0.1)", "data.val_fraction=0.2"]
    search += [MEETING, "+callbacks.accident._target_=sweeping.Accident", "sweep.parallel=2"]
    spawn(*SWEEP, *search, "optimized_metric=val/loss", ACCIDENT="lr 1 raise-once").finish(1)
    runs = sorted(runs_in(tmp_path / "s"), key=lambda run: run.status)
    assert [run.status for run in runs] == ["failed", "finished", "finished"]
    best = yaml.safe_load((tmp_path / "s/optimization_results.yaml").read_text())
    assert best["best_value"] == min(run.metrics["val/loss"] for run in runs[1:])


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.slow
def test_each_job_gets_a_gpu_of_its_own_by_default(spawn, tmp_path):
    both = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    spawn(*SWEEP, MEETING, "trainer.device=auto", "seed=0,1,2", CUDA_VISIBLE_DEVICES=both).finish()
    first, second, third = seen_in(tmp_path / "s")
    assert {first["gpus"], second["gpus"]} == set(both.split(","))
    assert {job["device"] for job in (first, second, third)} == {"cuda"}
    (before,) = (job for job in (first, second) if job["gpus"] == third["gpus"])
    assert third["began"] > before["ended"]

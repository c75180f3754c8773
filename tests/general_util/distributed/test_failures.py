"""One rank's failure ends them all, is shown once, and is recorded."""

import pytest

from anyrank.trainer.runs.checkpoint import saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.support import ROOT, SMALL, SMOOTH, TRAIN, TRIPWIRE, torchrun, wait_for_step, wait_until

pytestmark = pytest.mark.slow

RUN = [*SMOOTH, *TRIPWIRE, "run_dir=run", "trainer.log_every=1"]


def assert_failed(process, folder, message):
    wait_for_step(folder)
    output = process.finish("failure", seconds=30)
    run = open_run(folder)
    assert run.status == "failed"
    assert message in run.record["error"].splitlines()[0]
    assert output.count(f"error: {message}") == 1
    assert saved_steps(folder) == []
    wait_until(lambda: not process.family(), 10)


@pytest.mark.parametrize(
    ("trip", "message"),
    [
        ("2 3 raise", "rank 2: ValueError: the tripwire was hit"),
        ("1 3 SIGKILL", "rank 1 on "),
        ("0 3 SIGKILL", "rank 0 on "),
    ],
)
def test_a_failure_on_one_of_three_ranks(spawn, tmp_path, trip, message):
    assert_failed(spawn(*TRAIN, *RUN, "dist.nproc=3", TRIP=trip), tmp_path / "run", message)


@pytest.mark.extended
def test_a_rank_that_exits_cleanly_mid_run_under_torchrun(spawn, tmp_path):
    process = spawn(*torchrun("--nproc-per-node=2"), ROOT / "train.py", *RUN, TRIP="1 3 exit")
    assert_failed(process, tmp_path / "run", "rank 1: RuntimeError: sys.exit(0)")


def test_a_peer_that_is_busy_outside_any_collective_is_ended_too(spawn, tmp_path):
    unchecked = [*RUN, "trainer.approximate=true"]  # The check of the loss would meet the wire.
    process = spawn(*TRAIN, *unchecked, "dist.nproc=2", TRIP="1 1 raise", STEP_S=200)
    wait_until((tmp_path / "run/run.json").exists)
    assert "the tripwire was hit" in process.finish(1, seconds=30)
    assert open_run(tmp_path / "run").status == "failed"


def test_an_error_while_building_is_recorded_and_binds_no_later_attempt(spawn, tmp_path, train):
    broken = ["model=custom", "model._target_=zoo.Broken", "data.kind=regression", "dist.nproc=2"]
    output = spawn(*TRAIN, *SMALL, *broken, "run_dir=run", BROKEN_RANK=1).finish(1)
    assert "a bug in the user's model" in output
    assert "rank 1: ZeroDivisionError" in open_run(tmp_path / "run").record["error"]
    assert train(*SMOOTH, f"run_dir={tmp_path / 'run'}").record["error"] is None

"""Real processes are stopped and resumed, and end as the run that never was."""

import json
import os
import random
import shutil
import time
from functools import partial

import psutil
import pytest

from anyrank.trainer.runs.checkpoint import checkpoint_path, saved_steps
from anyrank.trainer.runs.run_folder import is_claimed, read_history
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ANYRANK,
    INTERRUPTED,
    NOISY,
    ROOT,
    SMALL,
    SMOOTH,
    TRAIN,
    TRIPWIRE,
    assert_agree,
    assert_identical,
    deepspeed,
    extended,
    torchrun,
    wait_for_step,
    wait_until,
)

pytestmark = pytest.mark.slow

TWO_EPOCHS = ["trainer.max_epochs=2", "trainer.log_every=4", *TRIPWIRE]
MODELS = {
    "net": [*SMALL, *TWO_EPOCHS],
    "pyramidnet": [*SMALL, *TWO_EPOCHS, "model=pyramidnet", "model.depth=8"],
    "fp16": [*SMOOTH, *TWO_EPOCHS, "trainer.precision=fp16", "trainer.micro_batch_size=6"],
}
LAYOUTS = {
    "ddp": ["dist.nproc=2"],
    "zero2": ["dist.nproc=2", "engine=deepspeed", "engine.zero_stage=2"],
    "zero3": ["dist.nproc=2", "engine=deepspeed", "engine.zero_stage=3"],
}


def assert_interrupted_at(folder, step):
    run = open_run(folder)
    assert (run.status, run.record["step"], saved_steps(folder)[-1]) == ("interrupted", step, step)


@pytest.mark.parametrize(
    ("model", "layout", "trip"),
    [
        extended("net", "ddp", "1 7 SIGUSR1"),
        ("pyramidnet", "ddp", "all 7 SIGINT"),
        extended("net", "zero2", "0 7 SIGUSR2"),
        extended("pyramidnet", "zero3", "1 7 SIGTERM"),
        ("fp16", "zero2", "1 7 SIGTERM"),
        ("net", "zero3", "1 7 SIGTERM"),
        extended("pyramidnet", "zero2", "1 7 SIGTERM"),
    ],
)
def test_a_run_stopped_mid_epoch_ends_bit_identical(spawn, tmp_path, model, layout, trip):
    command = [*TRAIN, *MODELS[model], *LAYOUTS[layout]]
    spawn(*command, "run_dir=unbroken").finish()
    spawn(*command, "run_dir=run", TRIP=trip).finish(INTERRUPTED)
    assert_interrupted_at(tmp_path / "run", 7)
    if model == "fp16":  # The lone sample of step 5 overflowed.
        manifest = json.loads((checkpoint_path(tmp_path / "run", 7) / "manifest.json").read_text())
        assert manifest["values"]["loss_scale"] == {"scale": 2**15, "good_steps": 2}
    shutil.move(tmp_path / "run", tmp_path / "moved")
    spawn(*ANYRANK, "resume", "moved").finish()
    assert_identical(tmp_path / "moved", tmp_path / "unbroken")


@pytest.mark.parametrize("optimizer", [extended("sgd"), "adamw", extended("adadelta")])
def test_a_run_moves_from_ddp_to_zero_3_to_one_process(
    spawn, tmp_path, train, reference, optimizer
):
    config = [*SMOOTH, *TRIPWIRE, f"optimizer={optimizer}"]
    spawn(*TRAIN, *config, "dist.nproc=2", "run_dir=run", TRIP="0 3 SIGTERM").finish(INTERRUPTED)
    assert_interrupted_at(tmp_path / "run", 2)
    zero = ["dist.nproc=3", "engine=deepspeed", "engine.zero_stage=3"]
    spawn(*ANYRANK, "resume", "run", *zero, TRIP="2 1 SIGTERM").finish(INTERRUPTED)
    assert_interrupted_at(tmp_path / "run", 3)
    run = train(*config, f"run_dir={tmp_path / 'run'}")
    assert_agree(run.path, reference(*config), world_size=1)
    assert [(a["world_size"], a["engine"]) for a in run.record["attempts"]] == [
        (2, "ddp"),
        (3, "deepspeed"),
        (1, "ddp"),
    ]


def test_a_run_moves_from_tensor_to_pipeline_to_fsdp_to_one_process(
    spawn, tmp_path, train, reference
):
    config = [*SMOOTH, *TRIPWIRE, "+model.dropout=0.0", "optimizer=adamw"]
    plan = ["tensor_plan.column=[6]", "tensor_plan.row=[9]", "dist.nproc=2", "run_dir=run"]
    layouts = ["dist.tensor_parallel=2", "dist.pipeline_parallel=2", "engine=fsdp"]
    for step, layout in enumerate(layouts, 1):
        spawn(*TRAIN, *config, *plan, layout, TRIP="1 1 SIGTERM").finish(INTERRUPTED)
        assert_interrupted_at(tmp_path / "run", step)
    run = train(*config, f"run_dir={tmp_path / 'run'}")
    assert_agree(run.path, reference(*config), world_size=1)


def test_a_bitwise_run_moves_from_two_ranks_to_three_to_one(spawn, tmp_path, train, reference):
    config = [*MODELS["pyramidnet"], "trainer.bitwise=true"]
    for ranks in (2, 3):
        options = [f"dist.nproc={ranks}", "run_dir=run"]
        spawn(*TRAIN, *config, *options, TRIP="1 5 SIGTERM").finish(INTERRUPTED)
    assert_identical(train(*config, f"run_dir={tmp_path / 'run'}").path, reference(*config))


def test_no_sample_is_repeated_or_skipped_when_the_ranks_change(spawn, tmp_path):
    seen = tmp_path / "seen"
    config = [*NOISY, *TRIPWIRE, "trainer.max_epochs=1", "+data.train.size=48", "run_dir=run"]
    config += ["trainer.batch_size=6", "data.num_classes=2", "+data.train.numbered=true"]
    config += ["model=custom", "model._target_=zoo.Witness"]
    spawn(*TRAIN, *config, "dist.nproc=2", TRIP="1 3 SIGTERM", SEEN=seen).finish(INTERRUPTED)
    spawn(*TRAIN, *config, "dist.nproc=3", SEEN=seen).finish()
    assert sorted(map(int, seen.read_text().split())) == list(range(48))


HALF_WRITTEN = "checkpoints/.partial-*/*"


def freeze_if_saving(process, folder, left_over):
    """Whether the process now stands still with a part of a checkpoint on the disk."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, pause=0.001)
    if set(folder.glob(HALF_WRITTEN)) - left_over:
        return True
    process.resume()
    return False


def test_kills_while_saving_and_at_random_moments_lose_nothing(spawn, tmp_path, reference):
    config = [
        "data.train_size=100",
        "data.test_size=20",
        "trainer.batch_size=4",
        "trainer.plot=false",
    ]
    config += ["trainer.checkpoint_every=1", "trainer.log_every=3", "trainer.threads=1"]
    kills = int(os.environ.get("TEST_KILLS", 4))
    config.append(f"trainer.max_epochs={kills // 2}")
    folder, moments = tmp_path / "run", random.Random(0)
    last_saved = [0]
    for attempt in range(1, kills + 1):
        left_over = set(folder.glob(HALF_WRITTEN))
        process = spawn(*TRAIN, *config, "run_dir=run")
        wait_until((folder / "run.json").exists)
        wait_until(lambda: len(open_run(folder).record["attempts"]) == attempt, pause=0.01)  # noqa: B023
        time.sleep(moments.uniform(0, 0.3))
        if attempt % 2:
            freeze = partial(freeze_if_saving, psutil.Process(process.popen.pid), folder, left_over)
            wait_until(freeze, pause=0.002)
        process.popen.kill()
        process.finish(-9)
        last_saved.append(max(saved_steps(folder), default=0))
    spawn(*TRAIN, *config, "run_dir=run").finish()
    assert_identical(folder, reference(*config))
    # A checkpoint that showed before it was whole would have been set aside for an earlier one.
    assert [attempt["start_step"] for attempt in open_run(folder).record["attempts"]] == last_saved
    assert not any(folder.glob("checkpoints/.partial-*"))


ENDLESS = [*SMOOTH, "trainer.max_epochs=100000", "trainer.log_every=1", "run_dir=run"]


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [
        ("anyrank", "terminate"),
        ("anyrank", "kill"),
        ("torchrun", "kill"),
        pytest.param("torchrun", "terminate", marks=pytest.mark.cold),
        pytest.param("deepspeed", "terminate", marks=[pytest.mark.cold, pytest.mark.extended]),
    ],
)
def test_ending_the_launcher_makes_its_ranks_save(spawn, tmp_path, launcher, ending):
    command = {
        "anyrank": [*TRAIN, "dist.nproc=2"],
        "torchrun": [*torchrun("--nproc-per-node=2"), ROOT / "train.py"],
        "deepspeed": [*deepspeed(2), ROOT / "train.py"],
    }
    process = spawn(*command[launcher], *ENDLESS)
    wait_for_step(tmp_path / "run", 7)
    getattr(process.popen, ending)()
    process.finish("failure", seconds=30)
    wait_until(lambda: not process.family(), 45)
    assert_interrupted_at(tmp_path / "run", read_history(tmp_path / "run")[-1]["step"])


def test_a_signal_to_every_descendant_spares_the_loader_workers(spawn, tmp_path):
    workers = ["data.num_workers=2", "+data.train.size=100000", "data.num_classes=2"]
    process = spawn(*TRAIN, *NOISY, *workers, "trainer.log_every=1", "run_dir=run")
    wait_for_step(tmp_path / "run")
    for member in process.family():
        member.terminate()
    assert "Traceback" not in process.finish(INTERRUPTED, seconds=30)
    assert open_run(tmp_path / "run").status == "interrupted"


def test_torchrun_restarts_into_the_same_default_folder(spawn, tmp_path, reference):
    launcher = torchrun("--nproc-per-node=2", "--max-restarts=1")
    config = [*SMOOTH, *TRIPWIRE, "trainer.checkpoint_every=1"]
    spawn(*launcher, ROOT / "train.py", *config, TRIP="1 5 raise-once").finish()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_agree(folder, reference(), world_size=2)
    assert [attempt["start_step"] for attempt in open_run(folder).record["attempts"]] == [0, 2]


def test_two_live_runs_cannot_share_a_folder(spawn, tmp_path):
    first = spawn(*TRAIN, *ENDLESS)
    wait_for_step(tmp_path / "run")
    assert "another run is using" in spawn(*TRAIN, *ENDLESS).finish(2)
    assert open_run(tmp_path / "run").status == "running"
    first.kill()
    assert not is_claimed(tmp_path / "run")


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(spawn, tmp_path, reference):
    config = [*MODELS["net"], "trainer.checkpoint_every=1"]
    spawn(*TRAIN, *config, "run_dir=run", TRIP="0 2 SIGTERM").finish(INTERRUPTED)
    # A limit on file size makes writes fail as a full disk does, and needs no privileges.
    limited = ["bash", "-c", 'ulimit -f 64; exec "$@"', "-", *ANYRANK, "resume", "run"]
    assert "cannot write a checkpoint" in spawn(*limited).finish(1)
    assert open_run(tmp_path / "run").status == "failed"
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-000000001", "step-000000002"]
    spawn(*ANYRANK, "resume", "run").finish()
    assert_identical(tmp_path / "run", reference(*config))

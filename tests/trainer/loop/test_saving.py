import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyrank
from anyrank.trainer.loop import metrics_log, saving
from anyrank.trainer.runs.checkpoint import checkpoint_path, open_checkpoint, saved_steps
from tests.support import SMALL, TRAIN, assert_identical, extended, wait_until

WIDE = [
    *SMALL,
    "model=custom",
    "model._target_=large.Wide",
    "+callbacks.witness._target_=large.Witness",
    "trainer.checkpoint_every=2",
    "trainer.keep_checkpoints=9",
    "trainer.threads=1",
    "data.test_size=5",
]


def content_of(folder, step):
    checkpoint = open_checkpoint(checkpoint_path(folder, step))
    parts = [*checkpoint.parts(weights=True), *checkpoint.parts(weights=False)]
    return {key: value for part in parts for key, value in part.items()}


def before_background_writes(monkeypatch, action):
    original = saving.save_tensors

    def save_tensors(*arguments):
        if threading.current_thread() is not threading.main_thread():
            action()
        original(*arguments)

    monkeypatch.setattr(saving, "save_tensors", save_tensors)


def test_a_background_checkpoint_holds_its_own_step_while_training_goes_on(train, monkeypatch):
    original, has_stepped, waits = metrics_log.MetricsLog.trained, threading.Event(), []
    before_background_writes(monkeypatch, lambda: waits.append(has_stepped.wait(60)))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "free_memory", lambda: 2**24)
        direct = train(*WIDE).path
    assert not waits

    def trained(self, batch, *rest):
        original(self, batch, *rest)
        if batch.step == 3:
            has_stepped.set()

    monkeypatch.setattr(metrics_log.MetricsLog, "trained", trained)
    run = train(*WIDE)
    assert waits and all(waits)
    assert (saved_steps(run.path), run.record["checkpoint_step"]) == ([2, 4, 5], 5)
    for step in (2, 4, 5):
        actual, wanted = content_of(run.path, step), content_of(direct, step)
        torch.testing.assert_close(actual, wanted, atol=0, rtol=0)


def test_a_failed_background_write_fails_the_run(train, monkeypatch, tmp_path):
    def fill_disk():
        if saved_steps(tmp_path / "run0"):
            raise OSError(28, "No space left on device")

    before_background_writes(monkeypatch, fill_disk)
    with pytest.raises(anyrank.RunError, match=r"cannot write a checkpoint.*No space left"):
        train(*WIDE)
    record = json.loads((tmp_path / "run0/run.json").read_text())
    assert (record["status"], record["checkpoint_step"]) == ("failed", 2)
    assert os.listdir(tmp_path / "run0/checkpoints") == ["step-000000002"]


def test_a_failing_run_completes_its_pending_write(train, monkeypatch, tmp_path):
    def trained(self, batch, *rest, original=metrics_log.MetricsLog.trained):
        if batch.step == 2:
            raise anyrank.RunError("the third step fails")
        original(self, batch, *rest)

    monkeypatch.setattr(metrics_log.MetricsLog, "trained", trained)
    before_background_writes(monkeypatch, lambda: time.sleep(0.3))
    with pytest.raises(anyrank.RunError, match="the third step fails"):
        train(*WIDE)
    assert content_of(tmp_path / "run0", 2)["callback/witness"][0]["steps"] == 2


@pytest.mark.slow
def test_a_kill_during_a_background_write_resumes_exactly(train, spawn, tmp_path):
    folder = tmp_path / "killed"
    process = spawn(*TRAIN, *WIDE, "trainer.max_epochs=3", f"run_dir={folder}")
    is_writing = lambda: saved_steps(folder) and list(folder.glob("checkpoints/.partial*"))  # noqa: E731
    wait_until(is_writing, 150, pause=0.002)
    process.kill()
    train(*WIDE, "trainer.max_epochs=3", "trainer.checkpoint_every=null", f"run_dir={folder}")
    assert_identical(
        folder, train(*WIDE, "trainer.max_epochs=3", "trainer.checkpoint_every=99").path
    )
    assert not list(folder.glob("checkpoints/.partial*"))


def test_a_checkpoint_never_makes_a_removed_run_folder_again(tmp_path):
    entries = [("model/a", torch.ones(2))]
    (run := tmp_path / "run").mkdir()
    draft = saving.Draft(run, {"step": 1})
    shutil.rmtree(run)
    with pytest.raises(OSError, match="No such file"):
        draft.write(entries, {"model/a"})
    with pytest.raises(OSError, match="No such file"):
        saving.Draft(run, {"step": 1})
    assert not run.exists()


def test_a_fork_waits_for_the_write():
    written = []
    write = ThreadPoolExecutor(1).submit(lambda: (time.sleep(0.3), written.append(True)))
    saving._background_writes.add(write)
    if (child := os.fork()) == 0:
        os._exit(0 if written else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("line", "mount", "limit", "stat"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nfile 500\nshmem 100"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss 400\ncache 500"),
    ],
)
def test_free_memory_keeps_to_the_limit_of_the_job(tmp_path, line, mount, limit, stat):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/other\n{line}\n")
    for group, value in (("job", "1000"), ("job/step", "max")):
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True)
        (folder / limit).write_text(value)
        (folder / "memory.stat").write_text(stat)
    assert saving.free_memory(tmp_path) == 600


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", extended("ddp"), extended("zero")])
def test_ranks_write_their_shares_of_a_checkpoint_that_resumes_exactly(
    on_ranks, train, tmp_path, name
):
    common = [*WIDE, "trainer.max_steps=3", "trainer.ema=0.5", "freeze=[blocks.1.*]"]
    common += ["optimizer=sgd", "optimizer.lr=0.001"]
    engines = {
        "ddp": ["engine=ddp"],
        "fsdp": ["engine=fsdp"],
        "zero": ["engine=deepspeed", "engine.zero_stage=3"],
    }
    jobs = {name: [*common, *engines[name]], "again": [f"from={name}:2", *common, *engines[name]]}
    assert on_ranks(3, jobs) == dict.fromkeys(jobs)
    wanted = content_of(train(*common).path, 2)
    assert_identical(tmp_path / "again", tmp_path / name)
    torch.testing.assert_close(content_of(tmp_path / name, 2), wanted, atol=1e-4, rtol=0)
    files = " ".join(os.listdir(checkpoint_path(tmp_path / name, 2)))
    assert all(f"tensors-{writer}" in files for writer in ("0", "rank1", "rank2"))

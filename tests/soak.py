"""Kills runs at random moments, which must then end as if never killed: make soak

Most attempts fork their two ranks from a process that has imported torch, which saves seconds
each. Every tenth starts under the real torchrun.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from anyrank.general_util.errors import UserError
from anyrank.trainer import cli
from anyrank.trainer.runs.run_folder import read_history
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ROOT,
    USER_CODE,
    Process,
    assert_identical,
    free_port,
    history_of,
    torchrun,
    wait_until,
)

ENGINES = {"ddp": [], "zero3": ["engine=deepspeed", "engine.zero_stage=3"], "fsdp": ["engine=fsdp"]}
CONFIG = [
    *["model=custom", "model._target_=lab.normed", "data=custom", "data.num_classes=3"],
    "data.allow_overlap=true",
    *["data.train._target_=lab.Table", "data.test._target_=lab.Table", "trainer.batch_size=8"],
    *["trainer.max_epochs=null", "trainer.checkpoint_every=2", "trainer.log_every=1"],
    *["trainer.ema=0.9", "+callbacks.diary._target_=lab.Diary", "trainer.plot=false"],
    *["trainer.device=cpu", "trainer.threads=1", "imports=[always_in_background]"],
]
STEPS_PER_KILL = 8


def be_rank(rank, port, overrides):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.path.append(str(USER_CODE))
    cli.main(["train", *overrides])


class ForkedRanks:
    def __init__(self, overrides):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        self.ranks = [context.Process(target=be_rank, args=(n, port, overrides)) for n in range(2)]
        for rank in self.ranks:
            rank.start()

    def finish(self):
        for rank in self.ranks:
            rank.join(900)
            assert rank.exitcode == 0

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join(30)


def attempts_in(folder):
    with suppress(UserError):
        return len(open_run(folder).stored.attempts)
    return 0


def last_step_in(folder):
    return max((line["step"] for line in read_history(folder)), default=0)


def soak(engine, kills, scratch, moments):
    steps = STEPS_PER_KILL * kills
    config = [*CONFIG, *ENGINES[engine], f"trainer.max_steps={steps}"]
    folder, unbroken, counts = scratch / engine, scratch / f"{engine}-unbroken", Counter()
    ForkedRanks([*config, f"run_dir={unbroken}"]).finish()
    config.append(f"run_dir={folder}")
    for kill in range(kills):
        before = attempts_in(folder)
        if kill % 10 == 9:
            attempt = Process(
                [*torchrun("--nproc-per-node=2"), ROOT / "train.py", *config], scratch, {}
            )
        else:
            attempt = ForkedRanks(config)
        try:
            wait_until(lambda before=before: attempts_in(folder) > before, 200, pause=0.005)
            target = open_run(folder).stored.attempts[-1]["start_step"] + moments.randint(0, 7)
            wait_until(lambda target=target: last_step_in(folder) >= target, 200, pause=0.01)
            time.sleep(moments.uniform(0, 0.03))
        finally:
            attempt.kill()
        assert open_run(folder).status != "finished"
        counts["under torchrun"] += isinstance(attempt, Process)
        counts["while saving"] += any(folder.glob("checkpoints/.partial*"))
    resumed_at = len({attempt["start_step"] for attempt in open_run(folder).stored.attempts})
    ForkedRanks(config).finish()
    assert_identical(folder, unbroken)
    assert (folder / "ema.safetensors").read_bytes() == (unbroken / "ema.safetensors").read_bytes()
    assert [line["step"] for line in history_of(folder) if "lr" in line] == [*range(1, steps + 1)]
    print(f"{engine}: identical after {kills} kills; {dict(counts)}; {resumed_at} start steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    multiprocessing.set_forkserver_preload(
        ["deepspeed", "anyrank.trainer.commands.attempt", "tests.support"]
    )
    moments = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        for number, engine in enumerate(ENGINES):
            soak(engine, len(range(number, arguments.kills, len(ENGINES))), Path(scratch), moments)

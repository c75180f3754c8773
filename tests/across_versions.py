"""One run, handed between two versions of torch. `make test-versions` names the other one."""

import os
import subprocess
import sys

import torch

from anyrank.trainer.runs.stored_run import open_run
from tests.support import ROOT, SMOOTH, TRIPWIRE, assert_agree

CONFIG = [
    *SMOOTH,
    *TRIPWIRE,
    "+model.dropout=0.0",  # torch does not promise the same masks in another version.
    "scheduler=constant",
    "trainer.max_epochs=2",
    "trainer.log_every=1",
    "trainer.checkpoint_every=1",
    "tensor_plan.column=[6]",
    "tensor_plan.row=[9]",
]


def test_a_run_passes_between_versions_and_through_every_engine(spawn, tmp_path, reference):
    here, other = sys.executable, os.environ["OTHER_PYTHON"]
    ask = [other, "-c", "from importlib.metadata import version; print(version('torch'))"]
    other_version = subprocess.check_output(ask, text=True, timeout=60).strip()
    assert not torch.__version__.startswith(other_version)

    def attempt(python, step, *layout, **env):
        overrides = [*CONFIG, *layout, f"trainer.max_steps={step}", "run_dir=run"]
        return spawn(python, ROOT / "train.py", *overrides, **env)

    attempt(other, 1).finish()
    attempt(here, 2, "dist.nproc=2", "engine=ddp").finish()
    attempt(here, 3, "dist.nproc=2", "engine=ddp", TRIP="1 1 SIGKILL").finish(1)
    attempt(here, 3, "dist.nproc=2", "engine=fsdp").finish()
    attempt(here, 4, "dist.nproc=2", "engine=deepspeed", "engine.zero_stage=3").finish()
    attempt(here, 5, "dist.nproc=2", "dist.tensor_parallel=2").finish()
    attempt(here, 6, "dist.nproc=2", "dist.pipeline_parallel=2").finish()
    attempt(other, 7).finish()

    attempts = open_run(tmp_path / "run").record["attempts"]
    assert [attempt["start_step"] for attempt in attempts] == [0, 1, 2, 2, 3, 4, 5, 6]
    assert [a["versions"]["torch"] == other_version for a in attempts] == [1, *[0] * 6, 1]
    assert_agree(tmp_path / "run", reference(*CONFIG, "trainer.max_steps=7"), world_size=1)

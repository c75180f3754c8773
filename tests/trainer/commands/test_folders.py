import re
from pathlib import Path

import pytest

from anyrank.trainer.commands.sweep_jobs import SweepFolders, distinguishing_keys
from anyrank.trainer.commands.sweep_runners import DirectRunner
from tests.support import config_of, run_command


def test_a_sweeps_folder_follows_the_experiment_and_what_sets_a_job_apart():
    known = SweepFolders(Path("none"), ["seed"])

    def folders(swept, *jobs):
        configs = [config_of(*job.split()) for job in jobs]
        values = [dict(word.split("=") for word in job.split()) for job in jobs]
        keys = [distinguishing_keys(config, configs, swept) for config in configs]
        return [known.folder_for(*job).name for job in zip(configs, keys, values, strict=True)]

    (first,) = folders(["seed"], "seed=1")
    assert re.fullmatch(r"seed-1_[0-9a-f]{8}", first)
    assert folders(["seed"], "seed=2", "dist.nproc=2 seed=1 trainer.max_epochs=9")[1] == first
    modes = folders(["debug"], "debug=dry_run", "debug=profile")
    lengths = folders(["trainer.max_steps"], "trainer.max_steps=4", "trainer.max_steps=5")
    assert len({*modes, *lengths, *folders([], "trainer.max_steps=6")}) == 5


def test_an_error_while_running_jobs_is_not_taken_for_the_sweepers(tmp_path, monkeypatch):
    def broken(self, jobs):
        raise ValueError("from a job")

    monkeypatch.setattr(DirectRunner, "run", broken)
    with pytest.raises(ValueError, match="from a job"):
        run_command("train", "-m", "seed=0,1", f"run_dir={tmp_path}")

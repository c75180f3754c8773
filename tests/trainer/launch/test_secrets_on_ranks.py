"""Secrets under launchers that start other processes, and ranks that leave without a word."""

import os
from pathlib import Path

import pytest
from guarded import GUARDED, ROTATED, SECRET, digest, holding, received

from anyrank.general_util.errors import UserError
from anyrank.trainer import cli
from anyrank.trainer.runs.stored_run import open_run

LEAVE = ["+callbacks.leave._target_=guarded.Leave", "run_dir=run"]


@pytest.fixture(autouse=True)
def in_test_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_ranks_get_their_own_jobs_secret_and_cannot_pass_for_finished(capfd):
    """One sweep shows both, since its jobs share their imports."""
    urls = [f"a://me:{secret}@{host}" for secret, host in ((SECRET, "one"), (ROTATED, "two"))]
    given = [f"+model.token={','.join(urls)}", *LEAVE, "+callbacks.leave.how=forked,native"]
    assert cli._dispatch(["train", "-m", *GUARDED, "dist.nproc=2", *given]) == 1
    assert received() == {(rank, digest(url)) for rank in "01" for url in urls}
    runs = [open_run(path.parent) for path in Path("run").glob("*/run.json")]
    ends = sorted((run.config["callbacks"]["leave"]["how"], run.status) for run in runs)
    assert ends == [("forked", "finished")] * 2 + [("native", "failed")] * 2
    assert holding(SECRET, ".") == holding(ROTATED, ".") == []
    assert SECRET not in "".join(capfd.readouterr())


def test_a_job_is_not_queued_without_a_secret_that_it_needs(train, monkeypatch, capsys):
    run = train(*GUARDED, f"+model.token={SECRET}", f"+vars.unused_api_key={ROTATED}")
    resume = ["resume", str(run.path), "trainer.max_epochs=2", "dist=slurm", "dist.dry_run=true"]
    with pytest.raises(UserError, match="export ANYRANK_SECRET_MODEL_TOKEN="):
        cli._dispatch(resume)
    monkeypatch.setenv("ANYRANK_SECRET_MODEL_TOKEN", SECRET)
    assert cli._dispatch(resume) == 0
    assert "#SBATCH" in capsys.readouterr().out


def test_a_lone_rank_that_leaves_with_status_0_has_failed(train, monkeypatch, capsys):
    statuses = []

    def leave(status):
        statuses.append(status)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "_exit", leave)
    with pytest.raises(KeyboardInterrupt):
        train(*GUARDED, *LEAVE, "task=regression", "+callbacks.leave.how=python")
    assert statuses == [1]
    assert "error: rank 0 called os._exit(0)" in capsys.readouterr().err
    assert open_run(Path("run")).status == "failed"
    assert os._exit is leave

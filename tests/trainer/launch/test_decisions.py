"""What launching decides, on machines and clusters that are only described."""

import math
from unittest import mock

import pytest
import torch

from anyrank.general_util.distributed import slurm
from anyrank.general_util.distributed.slurm import JobState, Partition, poll_interval
from anyrank.general_util.distributed.topology import Topology
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.job import Job
from anyrank.trainer.config.schema import (
    DistSettings,
    EngineSettings,
    Settings,
)
from anyrank.trainer.launch.ranks import choose_folder, count_local_ranks
from anyrank.trainer.launch.slurm_submit import _Submission, request_for
from anyrank.trainer.runs.stopping import Reason, seconds_until_stop
from tests.support import config_of


def ranks_to_start(settings, topology, env, gpus):
    with mock.patch.dict("os.environ", env), mock.patch.object(torch.cuda, "device_count") as count:
        count.return_value = gpus
        return count_local_ranks(settings, topology)


def test_a_lone_slurm_task_or_a_pod_starts_a_rank_for_each_gpu():
    slurm, lone = Settings(dist=DistSettings("slurm")), Topology("slurm", 1, 2)
    assert [ranks_to_start(slurm, lone, {}, gpus) for gpus in (0, 1, 4)] == [1, 1, 4]
    assert ranks_to_start(slurm, Topology("slurm", 1, 4, 1, 4), {}, 4) == 1
    assert (
        ranks_to_start(Settings(), Topology("pods", 1, 2), {"PET_NPROC_PER_NODE": "auto"}, 8) == 8
    )
    assert ranks_to_start(slurm, lone, {"SLURM_STEP_TASKS_PER_NODE": "2,1"}, 4) == 1
    single = Settings(dist=DistSettings("slurm"), engine=EngineSettings("data_parallel"))
    assert ranks_to_start(single, Topology("slurm"), {}, 4) == 1
    with pytest.raises(UserError, match="the launcher decides"):
        ranks_to_start(
            Settings(dist=DistSettings(nproc=3)), Topology("torchrun", 0, 2, 0, 2), {}, 0
        )


def request(*overrides):
    job = Job("train", config_of("dist=slurm", "run_dir=/runs/one", *overrides))
    partitions = {"cpu*": Partition(False, 8), "gpu": Partition(True, 64)}
    with mock.patch.object(slurm, "list_partitions", return_value=partitions):
        return request_for(job)


def test_a_submission_asks_for_a_cpu_per_thread_and_loader_worker():
    def cpus(*overrides):
        loaders = ["data=image_folder", "data.root=images", "data.num_workers=5"]
        return request(*loaders, *overrides).get("cpus_per_task")

    assert request("dist.partition=gpu", "dist.nproc=8")["cpus_per_task"] == 4
    assert request("dist.nproc=8")["cpus_per_task"] == 1
    assert (cpus(), cpus("trainer.threads=2"), cpus("dist.cpus=3")) == (8, 7, 3)
    assert cpus("dist.nproc=2") == 4  # The node has no more.
    assert cpus("dist.partition=gpu", "dist.gpus=4") == 36  # One task starts four ranks.
    assert cpus("dist.sbatch={cpus-per-gpu:9}") is None


@pytest.mark.parametrize(
    "override",
    [
        "run_dir='a\necho hello'",
        "run_dir='a%jb'",
        "dist.account='a\necho hello'",
        "dist.partition='cpu\r'",
        "dist.sbatch={comment:'a\necho hello'}",
        "dist.sbatch={a\\ b:1}",
    ],
)
def test_text_that_a_batch_script_cannot_hold_is_refused(override):
    with pytest.raises(UserError, match=r"line break|would rewrite|no name of an option"):
        request(override)


def test_following_asks_the_controller_ever_less_often():
    times = [0]
    while times[-1] < 3600:
        times.append(times[-1] + poll_interval(times[-1]))
    assert sum(time < 60 for time in times) <= 15
    assert times[-1] - times[-2] == pytest.approx(60)


def test_a_queued_job_whose_folder_is_gone_says_so(tmp_path, capsys):
    entry = _Submission("7", Job("train", config_of("dist=slurm", f"run_dir={tmp_path}/moved")))
    failed = JobState("FAILED", "JobLaunchFailure", 1, True, 60, 0)
    with mock.patch.object(slurm, "job_state", return_value=failed):
        entry.update(("FAILED", "JobLaunchFailure"), "")
    assert entry.status == 1
    assert "moved is gone" in capsys.readouterr().err


def test_a_submission_asks_for_a_gpu_only_where_there_are_any():
    def gpus(*overrides):
        return request(*overrides).get("gpus_per_node")

    assert (gpus(), gpus("dist.partition=gpu"), gpus("dist.partition=gpu", "dist.nproc=4")) == (
        None,
        1,
        4,
    )
    assert gpus("dist.partition=gpu", "dist.sbatch={gres:'gpu:a100:2'}") is None
    assert gpus("dist.nproc=2", "dist.sbatch={gpus-per-task:2}") == 4
    with pytest.raises(UserError, match=r"Use dist\.time"):
        gpus("dist.sbatch={time:5}")


def test_a_job_stops_before_its_limit_and_term_never_requeues():
    def left(limit_s, margin_s=None):
        return seconds_until_stop(JobState("RUNNING", "None", 0, True, limit_s, 10), margin_s)

    assert (left(60), left(3600), left(3600, 600), left(None)) == (35, 3410, 2990, math.inf)
    assert [r.name for r in Reason if r.requeues] == ["TIME_LIMIT", "SIGUSR1", "SIGUSR2"]
    assert max(Reason) == Reason.SIGTERM


def test_a_requeued_job_keeps_a_folder_that_is_named_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cfg = Composer().compose(overrides := ["hydra.run.dir=runs/${now:%S}"])
    first = choose_folder(cfg, "runs/01", "", overrides)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert choose_folder(cfg, "runs/02", "", overrides) == first == tmp_path / "runs/01"

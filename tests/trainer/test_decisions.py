"""The pure functions behind schedules, `auto`, launching and DeepSpeed's config."""

import itertools
import math
import re
from pathlib import Path

import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from anyrank.general_util.errors import UserError
from anyrank.general_util.slurm import JobState
from anyrank.general_util.topology import Topology
from anyrank.models.net import Net
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.schema import (
    DistSettings,
    EngineSettings,
    SchedulerSettings,
    Settings,
    TrainerSettings,
)
from anyrank.trainer.engines.stages import Trace, balance, choose_cuts
from anyrank.trainer.engines.zero_config import deepspeed_config
from anyrank.trainer.job import Job
from anyrank.trainer.launch.folders import SweepFolders, choose_folder, telling_keys
from anyrank.trainer.launch.start import ranks_to_start
from anyrank.trainer.launch.submit import request_for
from anyrank.trainer.schedules import build_schedule
from anyrank.trainer.stopping import Reason, seconds_until_stop
from anyrank.trainer.tuning import (
    Hardware,
    Workload,
    choose_layout,
    choose_precision,
    default_micro_batch_size,
)


def config_of(*overrides):
    composer = Composer()
    return composer.resolve(composer.compose(overrides))


@pytest.mark.parametrize(
    ("settings", "torchs"),
    [
        (SchedulerSettings("step", 2, 0.5), lambda o: lr_scheduler.StepLR(o, 10, 0.5)),
        (
            SchedulerSettings("multistep", milestones=[1, 3]),
            lambda o: lr_scheduler.MultiStepLR(o, [5, 15]),
        ),
        (SchedulerSettings("multistep"), lambda o: lr_scheduler.MultiStepLR(o, [20, 30])),
        (SchedulerSettings("cosine"), lambda o: lr_scheduler.CosineAnnealingLR(o, 40)),
        (
            SchedulerSettings("onecycle", warmup_fraction=0.3),
            lambda o: lr_scheduler.OneCycleLR(o, 1, 40),
        ),
    ],
)
def test_schedules_equal_torchs(settings, torchs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, schedule = torchs(optimizer), build_schedule(settings, 5, 40)
    for step in range(40):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("hardware", "precision", "layout"),
    [
        (Hardware("cpu"), "fp32", "channels_last"),
        (Hardware("cpu", cpu_has_bf16=True), "bf16", "channels_last"),
        (Hardware("cuda", 9), "bf16", "channels_last"),
        (Hardware("cuda", 7), "fp16", "channels_last"),
        (Hardware("cuda", 6), "fp32", "contiguous"),
    ],
)
def test_auto_suits_the_hardware_and_leaves_tiny_models_in_fp32(hardware, precision, layout):
    net, regression = Workload(12 * 10**6, True, True), Workload(2, False, True)
    assert choose_precision(hardware, net, 64) == precision
    assert choose_layout(hardware, net, precision) == layout
    assert choose_precision(hardware, regression, 32) == "fp32"
    assert choose_precision(hardware, Workload(10**9, True, False), 64) == "fp32"
    assert choose_layout(hardware, regression, "fp32") == "contiguous"


def test_default_micro_batches():
    bitwise = Settings(trainer=TrainerSettings(bitwise=True))
    assert default_micro_batch_size(Settings(), 3) == 22
    assert default_micro_batch_size(Settings(dist=DistSettings(pipeline_parallel=2)), 2) == 8
    assert {default_micro_batch_size(bitwise, ranks) for ranks in (1, 2, 3)} == {16}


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


def test_a_submission_asks_for_a_gpu_only_where_there_are_any():
    def gpus(*overrides):
        job = Job("train", config_of("dist=slurm", *overrides))
        return request_for(job, {"cpu*": False, "gpu": True}).get("gpus_per_node")

    assert (gpus(), gpus("dist.partition=gpu"), gpus("dist.partition=gpu", "dist.nproc=4")) == (
        None,
        1,
        4,
    )
    assert gpus("dist.partition=gpu", "dist.sbatch={gres:'gpu:a100:2'}") is None
    with pytest.raises(UserError, match=r"Use dist\.time"):
        gpus("dist.sbatch={time:5}")


def test_a_job_stops_before_its_limit_and_term_never_requeues():
    def left(limit_s, margin_s=None):
        return seconds_until_stop(JobState("RUNNING", "None", 0, True, limit_s, 10), margin_s)

    assert (left(60), left(3600), left(3600, 600), left(None)) == (35, 3410, 2990, math.inf)
    assert [r.name for r in Reason if r.requeues] == ["TIME_LIMIT", "SIGUSR1", "SIGUSR2"]
    assert max(Reason) == Reason.SIGTERM


def test_a_sweeps_folder_follows_the_experiment_and_what_sets_a_job_apart():
    known = SweepFolders(Path("none"), ["seed"])

    def folders(swept, *jobs):
        configs = [config_of(*job.split()) for job in jobs]
        values = [dict(word.split("=") for word in job.split()) for job in jobs]
        keys = [telling_keys(config, configs, swept) for config in configs]
        return [known.folder_for(*job).name for job in zip(configs, keys, values, strict=True)]

    (first,) = folders(["seed"], "seed=1")
    assert re.fullmatch(r"seed-1_[0-9a-f]{8}", first)
    assert folders(["seed"], "seed=2", "dist.nproc=2 seed=1 trainer.max_epochs=9")[1] == first
    modes = folders(["debug"], "debug=dry_run", "debug=profile")
    lengths = folders(["trainer.max_steps"], "trainer.max_steps=4", "trainer.max_steps=5")
    assert len({*modes, *lengths, *folders([], "trainer.max_steps=6")}) == 5


def test_a_requeued_job_keeps_a_folder_that_is_named_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cfg = Composer().compose(overrides := ["hydra.run.dir=runs/${now:%S}"])
    first = choose_folder(cfg, "runs/01", "", overrides)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert choose_folder(cfg, "runs/02", "", overrides) == first == tmp_path / "runs/01"


def test_deepspeed_settings_are_merged_and_conflicts_named():
    def merged(**extra):
        return deepspeed_config(Settings(engine=EngineSettings("deepspeed", config=extra)), "fp32")

    assert merged()["gradient_clipping"] == 0
    harmless = {"fp16": {"enabled": False, "loss_scale": 0}, "train_batch_size": "auto"}
    zero = merged(**harmless, zero_optimization={"stage": 2, "overlap_comm": True})
    assert zero["zero_optimization"]["overlap_comm"]
    assert "train_batch_size" not in zero
    for conflict, mend in [
        ({"zero_optimization": {"stage": 3}}, "engine.zero_stage"),
        ({"bf16": {"enabled": True}}, "trainer.precision"),
        ({"optimizer": {"type": "Adam"}}, "optimizer="),
        ({"gradient_clipping": 1.0}, "trainer.clip_grad_norm"),
    ]:
        with pytest.raises(UserError, match=mend):
            merged(**conflict)


@given(st.lists(st.integers(0, 20), min_size=3, max_size=8), st.integers(1, 3))
def test_stages_are_as_even_as_any_cut_makes_them(costs, parts):
    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    every = itertools.combinations(range(1, len(costs)), parts - 1)
    assert dearest(balance(costs, parts)) == min(map(dearest, every))


@pytest.mark.parametrize(
    ("count", "named", "message"),
    [(5, None, "4 layers"), (2, ["fc3"], "Did you mean fc"), (3, ["fc1", "conv2"], "in the order")],
)
def test_impossible_stages_are_refused(count, named, message):
    model = Net()
    with pytest.raises(UserError, match=message):
        choose_cuts(model, [Trace(model, True)], {}, count, named)


def test_stages_follow_the_models_own_forward_pass_in_each_mode():
    model, inputs = zoo.Viewing(3), torch.randn(2, 1, 6, 6)
    expected = model.eval()(inputs)
    trace = Trace(model, training=False)
    first, second = trace.stage(model, None, "conv"), trace.stage(model, "conv", None)
    assert torch.equal(second(first(inputs)), expected)
    assert not torch.equal(Trace(model, training=True).stage(model, None, None)(inputs), expected)


def test_the_loop_names_no_engine():
    source = (Path(__file__).parents[2] / "trainer/loop.py").read_text().lower()
    assert not re.search("ddp|deepspeed|zero|fsdp|fairscale|pipeline|parallel", source)

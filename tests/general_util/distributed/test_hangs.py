"""A rank that hangs without dying ends the run, and is the one that is named."""

import json
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accidents import CONFIG

from anyrank.general_util import dist_utils
from anyrank.general_util.distributed.lifeline import Heartbeats, StackReport, describe_hang
from anyrank.trainer.runs.stored_run import open_run
from tests.support import SMOOTH, TRAIN, assert_agree, extended, wait_until


@pytest.mark.slow
@pytest.mark.parametrize(
    ("late", "action"), [extended(1, "freeze"), extended(0, "freeze"), (1, "sleep")]
)
def test_a_hung_rank_ends_a_run_that_then_resumes(spawn, train, reference, tmp_path, late, action):
    folder = tmp_path / "run"
    options = ["run_dir=run", "dist.nproc=2", "dist.timeout_s=15"]
    options += ["data.num_workers=1"] * (action == "sleep")
    process = spawn(*TRAIN, *CONFIG, *options, HANG=f"{late} {action}")
    output = process.finish(1)
    wait_until(lambda: not process.family(), 30)

    run = open_run(folder)
    summary = run.record["error"].splitlines()[0]
    assert run.status == "failed"
    assert re.fullmatch(rf"rank {late} on \S+ did not arrive within dist.timeout_s=15\.", summary)
    assert output.count("error: ") == output.count(f"error: {summary}") == 1
    stacks = {path.name: path.read_text() for path in folder.glob("stacks-*")}
    assert "in run_loop" in stacks.pop(f"stacks-rank{1 - late}.txt")
    if action == "sleep":
        assert "dataloader.py" in stacks.pop(f"stacks-rank{late}.txt")
        assert f"Rank {late} is at:" in output
    assert stacks == {}

    resumed = train(*CONFIG, f"run_dir={folder}")
    assert resumed.record["attempts"][-1]["start_step"] >= 2
    assert_agree(folder, reference(*CONFIG), world_size=1)


@pytest.mark.slow
def test_the_stages_of_a_pipeline_may_all_be_busy_for_any_time(spawn, tmp_path):
    counting = ["+callbacks.counts._target_=accidents.WritesCounts", "run_dir=run"]
    stages = ["dist.nproc=3", "dist.pipeline_parallel=3", "engine.stages=[1,9]"]
    spawn(*TRAIN, *SMOOTH, *stages, *counting).finish()
    heartbeats = Heartbeats(range(3), timeout_s=60)
    for _ in range(100):
        for rank in range(3):
            heartbeats.hear(rank, json.loads((tmp_path / f"counts-{rank}.json").read_text()))
        heartbeats.advance(1)
    assert heartbeats.is_stalled
    assert not heartbeats.is_hung


def listen(seconds, counts, heartbeats=None):
    heartbeats = heartbeats or Heartbeats([0, 1], timeout_s=60)
    for second in range(seconds):
        for rank, count in counts(second).items():
            heartbeats.hear(rank, {"world": count})
        heartbeats.advance(1)
    return heartbeats


def test_only_waiting_or_silence_counts_as_a_hang():
    assert not listen(1000, lambda _: {0: 7, 1: 7}).is_hung  # Both load their data for long.
    assert not listen(1000, lambda t: {0: t + 1, 1: t}).is_hung
    assert not listen(59, lambda _: {0: 8, 1: 7}).is_hung
    assert listen(61, lambda _: {0: 8, 1: 7}).is_hung
    assert not listen(59, lambda _: {0: 7}).is_hung
    assert listen(70, lambda _: {0: 7}).is_hung


def test_a_suspended_job_and_a_rank_that_has_left_are_no_hang():
    heartbeats = listen(5, lambda _: {0: 8, 1: 7})
    heartbeats.advance(3600)
    assert not heartbeats.is_hung
    heartbeats.forget(1)
    assert not listen(1000, lambda _: {0: 8}, heartbeats).is_hung


def test_ranks_that_wait_on_a_gpu_or_in_a_receive_are_not_blamed():
    def blamed(silent=(), receiving=(), **counts):
        answers = {
            int(name[1:]): StackReport(own, int(name[1:]) in receiving, "", "")
            for name, own in counts.items()
        }
        summary = describe_hang(answers, list(silent), ["node"] * 4, 60).splitlines()[0]
        return [int(rank) for rank in re.findall(r"rank (\d) on", summary)]

    assert blamed(r0={"all": 9}, r1={"all": 8}, r2={"all": 12}) == [1]
    assert blamed(silent=[2], r0={"all": 9}, r1={"all": 9}) == [2]
    assert blamed(silent=[2], r0={"all": 8}, r1={"all": 9}) == [0, 2]
    assert blamed(receiving=[1], r0={"all": 9}, r1={"all": 9}) == [0]
    # Rank 0 is behind in one group only because it waits for rank 1 in another.
    assert blamed(r0={"a": 5, "b": 2}, r1={"a": 4}, r2={"b": 3}) == [1]
    assert blamed(r0={"a": 5, "b": 2}, r1={"a": 4, "b": 3}) == []


def test_groups_that_a_library_makes_follow_the_time_out():
    def timeout_of(group):
        return group._get_backend(torch.device("cpu")).options._timeout

    cfg = {"dist": {"timeout_s": 7200}, "trainer": {"device": "cpu"}}
    with dist_utils.setup_deepspeed_distributed(cfg):
        import deepspeed

        limit = timeout_of(deepspeed.comm.new_group([0]))
        assert limit == timeout_of(dist.group.WORLD)
    assert timedelta(hours=2) <= limit <= timedelta(hours=2, seconds=30)
    assert dist.distributed_c10d.default_pg_timeout == dist.default_pg_timeout

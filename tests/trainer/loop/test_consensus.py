"""What the ranks tell each other in a step, besides gradients."""

import itertools

import pytest

from tests.plain import own


@pytest.mark.slow
def test_a_slow_step_reduces_the_used_flags_the_vote_and_a_tasks_counts(on_ranks, tmp_path):
    expected = {"OverSamples": 2, "OverUnits": 3}
    config = own("Small", "Table", "trainer.micro_batch_size=null", "trainer.batch_size=8")
    config += ["task=custom", "trainer.max_steps=4", "trainer.approximate=true"]
    jobs = {f"run-{task}": [*config, f"task._target_=all_reduces.{task}"] for task in expected}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for task, count in expected.items():
        started = map(int, (tmp_path / task).read_text().split())
        assert [after - before for before, after in itertools.pairwise(started)][-3:] == [count] * 3

"""trainer.max_minutes. A budget of an instant ends a new run after its first step."""

import json

import pytest

from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.stored_run import open_run
from tests.support import REGRESSION, assert_identical, history_of, weights_of

INSTANT = "trainer.max_minutes=1e-9"
# Only the evaluation after the first step could be better than the one after the second.
WORSENING = [*REGRESSION, "optimized_metric=test/loss", "optimized_mode=max"]
WORSENING += ["trainer.max_epochs=50", "trainer.patience=3"]
PLATEAU = ["scheduler=plateau", "scheduler.patience=0"]


def test_a_run_out_of_time_is_finished_and_goes_on_to_the_unbroken_runs_bits(train, tmp_path):
    config = [*WORSENING, *PLATEAU, f"run_dir={tmp_path / 'cut'}"]
    cut = train(*config, INSTANT)
    ending = {"status": "finished", "step": 1, "final_step": 1, "out_of_time": True}
    assert ending.items() <= cut.record.items()
    one_step = train(*WORSENING, *PLATEAU, "trainer.max_steps=1")
    assert cut.metrics == one_step.metrics
    assert weights_of(cut.path)["weight"].equal(weights_of(one_step.path)["weight"])

    assert len(train(*config, INSTANT).record["attempts"]) == 1
    whole, extended = train(*WORSENING, *PLATEAU), train(*config, "trainer.max_minutes=60")
    assert_identical(extended.path, whole.path)
    assert (extended.record["final_step"], extended.record["out_of_time"]) == (2, False)
    with pytest.raises(UserError, match=r"trainer\.max_minutes: 60"):
        train(*config, INSTANT)


def test_the_minutes_of_earlier_attempts_count(train, tmp_path):
    config = [*REGRESSION, f"run_dir={tmp_path}/run"]
    record = train(*config, INSTANT).record
    record["attempts"][0]["seconds"] = 3600
    (tmp_path / "run/run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    run = train(*config, "trainer.max_minutes=59")
    assert (run.status, run.record["step"], len(run.record["attempts"])) == ("finished", 1, 2)
    assert [line["step"] for line in history_of(run.path)] == [1]


@pytest.mark.slow
def test_all_ranks_run_out_of_time_at_one_step(on_ranks, tmp_path):
    endless = [*REGRESSION, "trainer.max_epochs=1000000", "trainer.eval_every=1000000"]
    assert on_ranks(2, {"run": [*endless, "trainer.max_minutes=0.005"]}) == {"run": None}
    run = open_run(tmp_path / "run")
    assert (run.status, run.record["out_of_time"]) == ("finished", True)
    assert history_of(run.path)[-1]["step"] == run.record["step"]

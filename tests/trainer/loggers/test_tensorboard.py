import pytest

from tests.support import REGRESSION


def test_tensorboard_gets_the_metrics(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(*REGRESSION, "logger=tensorboard")
    last = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("test/loss")[-1]
    assert (last.step, last.value) == (10, pytest.approx(run.metrics["test/loss"]))


def test_steps_that_are_trained_again_replace_those_of_a_killed_attempt(open_logger, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for start_step, steps, value in [(0, [1, 2], 1.0), (0, [1, 2, 3], 2.0), (2, [3], 3.0)]:
        logger = open_logger("logger=tensorboard", start_step=start_step)
        for step in steps:
            logger.log(step, {"train/loss": value})
        logger.close()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [(1, 2), (2, 2), (3, 3)]

import pytest

from tests.support import REGRESSION


def test_tensorboard_gets_the_metrics(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(*REGRESSION, "logger=tensorboard")
    last = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("test/loss")[-1]
    assert (last.step, last.value) == (10, pytest.approx(run.metrics["test/loss"]))

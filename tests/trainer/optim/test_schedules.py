import pytest
import torch
from torch.optim import lr_scheduler

from anyrank.trainer.config.schema import SchedulerSettings, Settings
from anyrank.trainer.loop.optimization import schedule_for
from anyrank.trainer.runs.progress import Length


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
    scheduler = torchs(optimizer)
    schedule = schedule_for(Settings(scheduler=settings), Length(5, 40, None), None)
    for step in range(40):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        (SchedulerSettings("linear"), [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        (
            SchedulerSettings("wsd", decay_fraction=0.5, warmup_steps=2),
            [0.5, 1, 1, 1, 2 / 3, 1 / 3],
        ),
        (SchedulerSettings("cosine", warmup_steps=4, min_factor=0.6), [0.25, 0.5, 0.75, 1, 1, 0.6]),
    ],
)
def test_the_factor_of_each_step(settings, factors):
    schedule = schedule_for(Settings(scheduler=settings), Length(3, 6, None), None)
    assert [schedule(step) for step in range(6)] == pytest.approx(factors)

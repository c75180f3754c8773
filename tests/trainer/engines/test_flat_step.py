"""A small model's step must not drown in anyrank's Python. These tests count, and time nothing."""

import sys
from collections import Counter

import lab
import pytest
from torch import nn

import anyrank
from tests.plain import own
from tests.support import ROOT

STEPS = 20
SOURCE = tuple(str(ROOT / folder) for folder in ("anyrank", "data", "general_util", "trainer"))


class Counting(lab.Small):
    """Counts the calls from its 10th training pass to its 30th, and the frames above itself."""

    calls, passes, depth = Counter(), [], []

    def forward(self, rows):
        self.passes.extend([None] * self.training)
        if len(self.passes) == 10:
            frame, above = sys._getframe(), []
            while frame := frame.f_back:
                above.append(frame.f_code.co_filename)
            self.depth.append(sum(name.startswith(SOURCE) for name in above))
            sys.setprofile(self.note)
        elif len(self.passes) == 10 + STEPS:
            sys.setprofile(None)
        return super().forward(rows)

    @classmethod
    def note(cls, frame, event, _):
        code = frame.f_code
        if event == "call" and code is nn.Module.named_modules.__code__:
            cls.calls["walk"] += 1
        if event == "call" and code.co_filename.startswith(SOURCE):
            cls.calls[f"{code.co_filename.rpartition('/')[2]}:{code.co_qualname}"] += 1


class AfterStep(anyrank.Callback):
    def after_step(self, run):
        pass


class AfterEvaluation(anyrank.Callback):
    def after_evaluation(self, run, metrics):
        pass


@pytest.fixture
def calls_of(train):
    def run(*more):
        for notes in (Counting.calls, Counting.passes, Counting.depth):
            notes.clear()
        config = own("Small", "Table", "trainer.micro_batch_size=null", "optimizer=adamw")
        config += [f"model._target_={__name__}.Counting", "trainer.batch_size=1"]
        try:
            train(*config, *more)
        finally:
            sys.setprofile(None)
        return Counting.calls.copy()

    return run


def test_a_step_makes_few_calls_and_the_model_is_few_frames_deep(calls_of):
    calls = calls_of()
    assert 0 < calls.total() / STEPS <= 120, calls
    assert 0 < Counting.depth[0] <= 20


def test_a_callback_costs_only_in_the_hooks_that_it_defines(calls_of):
    idle = calls_of(f"+callbacks.it._target_={__name__}.AfterEvaluation")
    busy = calls_of(f"+callbacks.it._target_={__name__}.AfterStep")
    assert "callbacks.py:Hooks._call_users" not in idle
    assert busy["callbacks.py:Hooks._call_users"] == STEPS
    assert "walk" not in busy

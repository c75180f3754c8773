"""What the replicated engines do differently on a GPU, as far as a CPU can show it."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from anyrank.trainer.engines.ddp import in_callers_autocast
from tests.support import SMOOTH


def test_data_parallels_threads_keep_the_callers_autocast_type():
    layer, inputs = nn.Linear(2, 2), torch.ones(1, 2)
    with ThreadPoolExecutor(1) as thread:
        with torch.autocast("cpu", torch.float16):  # Not the CPU's default.
            assert (
                thread.submit(in_callers_autocast(layer, "cpu"), inputs).result().dtype
                == torch.float16
            )
        assert (
            thread.submit(in_callers_autocast(layer, "cpu"), inputs).result().dtype == torch.float32
        )


def test_a_model_that_fails_its_trial_on_the_cpu_trains_with_the_safe_choices(train, monkeypatch):
    own_process, forward = os.getpid(), nn.Conv2d.forward

    def only_here(layer, inputs):
        assert os.getpid() == own_process, "as a layer that has only CUDA kernels fails"
        return forward(layer, inputs)

    monkeypatch.setattr(nn.Conv2d, "forward", only_here)
    run = train(*SMOOTH, "trainer.precision=auto")
    assert list(run.record["choices"].values())[:2] == ["fp32", "contiguous"]

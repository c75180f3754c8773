"""Tasks that note, in each step, how many all-reduces their rank has started so far."""

import time
from pathlib import Path

import torch.distributed as dist
from torch.nn import functional as F

import anyrank

_started, _all_reduce = [], dist.all_reduce


def _noting(*args, **kwargs):
    _started.append(None)
    return _all_reduce(*args, **kwargs)


class OverSamples(anyrank.Task):
    def step(self, model, batch):
        outputs = model(batch[0])
        if outputs.requires_grad and dist.get_rank() == 0:
            dist.all_reduce = _noting  # DDP reduces the gradients without it.
            outputs.register_hook(self._note)
        return {"loss": F.cross_entropy(outputs, batch[1])}

    def _note(self, _gradient):
        time.sleep(0.13)  # Quicker steps would share one vote on stopping.
        with Path(type(self).__name__).open("a") as file:
            print(len(_started), file=file)


class OverUnits(OverSamples):
    def count(self, batch):
        return len(batch[1])

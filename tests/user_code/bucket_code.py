"""For `imports`: short leases. Also a callback that paces a run, and a model of 1 GB."""

import os
import time
from pathlib import Path

import torch

import anyrank
from anyrank.trainer.launch import mirror

mirror.LEASE_S = float(os.environ.get("LEASE_S", mirror.LEASE_S))
mirror.PATIENCE_S = float(os.environ.get("PATIENCE_S", mirror.PATIENCE_S))


class Paced(anyrank.Callback):
    """Each step takes $STEP_S. After step $HOLD_AT, it waits until there is a file `go`."""

    def after_step(self, run):
        time.sleep(float(os.environ.get("STEP_S", 0)))
        while run.step == int(os.environ.get("HOLD_AT", 0)) and not Path("go").exists():
            time.sleep(0.05)


class Large(torch.nn.Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.ballast = torch.nn.ParameterList(torch.rand(2**23) for _ in range(32))

    def forward(self, x):
        return super().forward(x.flatten(1)) + sum(part[0] for part in self.ballast)

"""Importing this makes the ranks take their disks for separate ones. Only rank 0 can read."""

import os

from anyrank.trainer.runs import weights
from anyrank.trainer.runs.checkpoint import Checkpoint

weights.Weights.all_ranks_can_map = lambda _self, _world: False
if os.environ["RANK"] != "0":
    weights.read_weights = Checkpoint.parts = None

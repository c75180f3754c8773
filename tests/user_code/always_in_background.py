"""For `imports`: makes even a tiny model's ranks write its checkpoints in the background."""

from anyrank.trainer.loop import saving

saving._MIN_LARGE_PARAMETERS = 0

name: binary
_target_: anyrank.trainer.tasks.binary

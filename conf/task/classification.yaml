name: classification
_target_: anyrank.trainer.tasks.classification

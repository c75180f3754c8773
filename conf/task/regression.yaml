name: regression
_target_: anyrank.trainer.tasks.regression

name: regression  # the Euclidean distance of output and target
_target_: anyrank.trainer.tasks.regression  # the function

name: classification  # cross-entropy and accuracy
_target_: anyrank.trainer.tasks.classification  # the function

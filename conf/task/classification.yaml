name: classification  # cross-entropy and accuracy; takes task.weight, +task.ignore_index and label_smoothing
_target_: anyrank.trainer.tasks.classification  # the class

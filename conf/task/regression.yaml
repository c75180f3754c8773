name: regression  # the Euclidean distance of output and target, or +task.loss=mse, mae or huber
_target_: anyrank.trainer.tasks.regression  # the class

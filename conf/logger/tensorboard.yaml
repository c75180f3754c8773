tensorboard:
  _target_: anyrank.trainer.loggers.TensorBoard  # writes to tensorboard/ in the run folder

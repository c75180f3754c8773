tensorboard:
  _target_: anyrank.trainer.loggers.TensorBoard

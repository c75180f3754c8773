wandb:
  _target_: anyrank.trainer.loggers.Wandb
  project: null
  entity: null
  name: null
  group: null
  tags: null
  mode: null
  close_timeout_s: 30

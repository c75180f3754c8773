# @package _global_
# One of its 2,000 rows is corrupt.
defaults:
  - override /model: linear
  - override /data: custom

data:
  train: {_target_: spike.readings, corrupt: 1234}
  test: {_target_: spike.readings, size: 200}

optimizer:
  lr: 0.1

trainer:
  max_epochs: 1
  log_every: 10

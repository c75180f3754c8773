# @package _global_
defaults:
  - override /scheduler: constant

model:
  name: linear
  _target_: anyrank.models.linear.Linear

trainer:
  max_epochs: 5
  batch_size: 32
  eval_batch_size: 1000
  log_every: 1000

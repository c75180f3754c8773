# @package _global_
defaults:
  - override /optimizer: sgd

model:
  name: resnet18  # names runs
  _target_: anyrank.models.resnet.resnet18  # the function that builds it

trainer:
  log_every: 10

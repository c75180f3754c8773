# @package _global_
defaults:
  - override /optimizer: sgd

model:
  name: resnet18
  _target_: anyrank.models.resnet.resnet18

trainer:
  log_every: 10

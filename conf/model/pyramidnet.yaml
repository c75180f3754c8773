# @package _global_
defaults:
  - override /optimizer: sgd

model:
  name: pyramidnet
  _target_: anyrank.models.pyramidnet.PyramidNet
  depth: 110
  alpha: 48
  bottleneck: false

trainer:
  eval_batch_size: 128
  log_every: 10

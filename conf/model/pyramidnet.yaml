# @package _global_
defaults:
  - override /optimizer: sgd

model:
  name: pyramidnet  # names runs
  _target_: anyrank.models.pyramidnet.PyramidNet  # the class
  depth: 110  # 6n + 2, or 9n + 2 with bottlenecks
  alpha: 48  # the channels gained from the first block to the last
  bottleneck: false  # blocks of three convolutions instead of two

trainer:
  eval_batch_size: 128
  log_every: 10

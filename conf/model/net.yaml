# @package _global_
defaults:
  - override /optimizer: adadelta
  - override /scheduler: step

model:
  name: net
  _target_: anyrank.models.net.Net
  conv_dropout: 0.25
  fc_dropout: 0.5

trainer:
  max_epochs: 14
  eval_batch_size: 1000

tensor_plan:
  column: [fc1]
  row: [fc2]

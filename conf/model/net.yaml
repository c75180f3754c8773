# @package _global_
defaults:
  - override /optimizer: adadelta
  - override /scheduler: step

model:
  name: net  # names runs
  _target_: anyrank.models.net.Net  # the class
  conv_dropout: 0.25  # the rate after the convolutions
  fc_dropout: 0.5  # the rate between the linear layers

trainer:
  max_epochs: 14
  eval_batch_size: 1000

tensor_plan:
  column: [fc1]
  row: [fc2]

# @package _global_
defaults:
  - override /optimizer: preset/mlp

model:
  name: mlp  # names runs
  _target_: anyrank.models.mlp.MLP  # the class
  widths: [128, 128]  # of the hidden layers
  embedding_size: 8  # numbers that stand for each category of a table
  dropout: 0.0  # the rate after each hidden layer

trainer:
  max_epochs: 50
  batch_size: 256
  eval_batch_size: 1000
  log_every: 1000

tensor_plan:
  column: [layers.0]
  row: [layers.3]

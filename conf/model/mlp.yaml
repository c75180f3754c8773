# @package _global_
defaults:
  - override /optimizer: preset/mlp

model:
  name: mlp
  _target_: anyrank.models.mlp.MLP
  widths: [128, 128]
  embedding_size: 8
  dropout: 0.0

trainer:
  max_epochs: 50
  batch_size: 256
  eval_batch_size: 1000
  log_every: 1000

tensor_plan:
  column: [layers.0]
  row: [layers.3]

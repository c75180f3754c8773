# @package _global_
defaults:
  - override /optimizer: preset/tabular
  - override /scheduler: onecycle

model:
  name: tabular
  _target_: anyrank.models.tabular.Tabular
  members: 8
  widths: [64, 64, 64]
  embedding_size: 4
  dropout: 0.1
  column_dropout: null

optimized_metric: auto

trainer:
  max_epochs: auto
  batch_size: auto
  final_weights: auto
  precision: fp32
  eval_batch_size: 1000
  log_every: 1000

# @package _global_
defaults:
  - override /optimizer: preset/tabular
  - override /scheduler: onecycle

model:
  name: tabular  # names runs
  _target_: anyrank.models.tabular.Tabular  # the class
  members: 8  # networks that each have their own loss, and whose answers are averaged
  widths: [64, 64, 64]  # of each member's hidden layers
  embedding_size: 4  # numbers that stand for each column of a table
  dropout: 0.1  # the rate after each hidden layer
  column_dropout: null  # the rate for whole columns; null: up to 0.3, where they are many and rows few

optimized_metric: auto

trainer:
  max_epochs: auto
  batch_size: auto
  final_weights: auto
  precision: fp32
  eval_batch_size: 1000
  log_every: 1000

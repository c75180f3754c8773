# @package _global_
# The negatives are the whole batch, on any number of ranks.
defaults:
  - override /task: custom
  - override /model: custom
  - override /data: custom

model:
  _target_: contrastive.TwoTowers

task:
  _target_: contrastive.Contrastive

data:
  train: {_target_: contrastive.TwoViews}
  test: {_target_: contrastive.TwoViews, size: 13, seed: 1}

trainer:
  batch_size: 16
  eval_batch_size: 8

# @package _global_
# The model returns a dict of losses, which are logged and summed.
defaults:
  - override /task: model_loss
  - override /model: custom
  - override /data: custom

model:
  _target_: detection.tiny_retinanet

data:
  train: {_target_: detection.Squares}
  test: {_target_: detection.Squares, size: 13, start: 100}
  collate: {_target_: detection.as_lists}

trainer:
  batch_size: 16

# @package _global_
# Every counted pixel weighs the same. The metric needs torchmetrics.
defaults:
  - override /task: classification
  - override /model: custom
  - override /data: custom

model:
  _target_: segmentation.segmenter

task:
  ignore_index: 255

metrics:
  iou: {_target_: torchmetrics.JaccardIndex, task: multiclass, num_classes: 3}
optimized_metric: test/iou

data:
  train: {_target_: segmentation.Scenes}
  test: {_target_: segmentation.Scenes, size: 13, start: 100}

trainer:
  batch_size: 16

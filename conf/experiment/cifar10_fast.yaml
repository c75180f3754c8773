# @package _global_
# About five minutes on two CPU cores. Chosen on a validation split.
defaults:
  - override /task: classification
  - override /optimizer: preset/cifar10_fast
  - override /model: convnet
  - override /data: cifar10

data:
  crop_padding: 2

task:
  label_smoothing: 0.1

trainer:
  max_epochs: 5
  log_every: 200

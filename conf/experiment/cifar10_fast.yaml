# @package _global_
# About five minutes on two CPU cores with bf16 instructions. Chosen on a validation split.
defaults:
  - override /task: classification
  - override /optimizer: preset/cifar10_fast
  - override /model: convnet
  - override /data: cifar10

model:
  widths: [48, 96, 192]

data:
  crop_padding: 2

task:
  label_smoothing: 0.1

trainer:
  max_epochs: 6
  log_every: 200

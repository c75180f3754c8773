# @package _global_
# One epoch of a small network. Chosen on a validation split.
defaults:
  - override /task: classification
  - override /model: convnet
  - override /data: mnist

model:
  widths: [16, 32, 64]

data:
  crop_padding: 1

task:
  label_smoothing: 0.1

optimizer:
  lr: 0.01

trainer:
  max_epochs: 1
  log_every: 100

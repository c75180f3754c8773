# @package _global_
# More accurate than cifar10_fast, in less time on a CPU. Chosen on a validation split.
defaults:
  - override /task: classification
  - override /optimizer: preset/filter_muon
  - override /scheduler: linear
  - override /model: whitened_net
  - override /data: cifar10

model:
  widths: [32, 96, 160]
  views: 2

data:
  crop_padding: 0
  flip: alternate

task:
  label_smoothing: 0.2

optimizer:
  lr: 0.1

# Each rate is in proportion to the batch size, and so is each rate times its weight decay.
param_groups:
  - match: "*.bias"
    optimizer: {_target_: torch.optim.SGD, lr: 13, weight_decay: 3.8e-5, momentum: 0.85, nesterov: true}
  - match: fc.weight
    optimizer: {_target_: torch.optim.SGD, lr: 0.225, weight_decay: 2.2e-3, momentum: 0.85, nesterov: true}

trainer:
  batch_size: 250
  max_epochs: 9
  eval_every: 1800
  log_every: 100

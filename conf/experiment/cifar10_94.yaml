# @package _global_
# Airbench's settings, aimed at 94% in seconds on one GPU. It has never been run to its end.
defaults:
  - override /task: classification
  - override /optimizer: preset/filter_muon
  - override /scheduler: linear
  - override /model: whitened_net
  - override /data: cifar10

model:
  views: 6

data:
  crop_padding: 2
  flip: alternate

task:
  label_smoothing: 0.2

# Each rate is in proportion to the batch size, and so is each rate times its weight decay.
param_groups:
  - match: "*.bias"
    optimizer: {_target_: torch.optim.SGD, lr: 106, weight_decay: 3.8e-5, momentum: 0.85, nesterov: true}
  - match: fc.weight
    optimizer: {_target_: torch.optim.SGD, lr: 1.75, weight_decay: 2.3e-3, momentum: 0.85, nesterov: true}

trainer:
  batch_size: 2000
  eval_batch_size: 2000
  max_epochs: 8
  eval_every: 200
  log_every: 25

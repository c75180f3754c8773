# @package _global_
# The critic has five updates for each of the generator's, which has an optimizer of its own.
defaults:
  - override /task: custom
  - override /model: custom
  - override /data: custom
  - override /optimizer: custom
  - override /scheduler: linear

model:
  _target_: wgan.WGAN

task:
  _target_: wgan.Wasserstein

phases:
  - {name: critic, match: ["critic.*"], repeat: 5}
  - name: generator
    match: ["generator.*"]
    optimizer: {_target_: torch.optim.Adam, lr: 5.0e-4, betas: [0.5, 0.9]}

optimizer:
  _target_: torch.optim.Adam
  lr: 2.0e-3
  betas: [0.5, 0.9]

data:
  train: {_target_: wgan.Ring}
  test: {_target_: wgan.Ring, size: 512, seed: 1}

trainer:
  batch_size: 256
  max_epochs: 60

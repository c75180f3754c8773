# @package _global_
# Draws digits. The pictures are in the run's images/samples, and in `anyrank report`.
defaults:
  - override /task: custom
  - override /model: custom
  - override /data: mnist
  - override /optimizer: custom
  - override /scheduler: constant

model:
  _target_: dcgan.DCGAN
  width: 32

task:
  _target_: dcgan.Adversarial

phases:
  - {name: critic, match: ["critic.*"]}
  - {name: generator, match: ["generator.*"]}

optimizer:
  _target_: torch.optim.Adam
  lr: 4.0e-4
  betas: [0.5, 0.999]

callbacks:
  samples: {_target_: dcgan.Samples}

data:  # pixels from -1 to 1, as the generator gives them
  mean: [0.5]
  std: [0.5]

trainer:
  max_epochs: 5
  ema: 0.99
  max_eval_batches: 4

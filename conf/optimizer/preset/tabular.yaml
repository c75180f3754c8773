# @package optimizer
defaults:
  - /optimizer/adamw@_here_
  - _self_

lr: 1.5e-2
betas: [0.9, 0.95]
weight_decay: 0.06

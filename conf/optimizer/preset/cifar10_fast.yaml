# @package optimizer
defaults:
  - /optimizer/sgd@_here_
  - _self_

lr: 0.15
nesterov: true
weight_decay: 5.0e-4

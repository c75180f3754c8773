# @package optimizer
defaults:
  - /optimizer/sgd@_here_
  - _self_

nesterov: true

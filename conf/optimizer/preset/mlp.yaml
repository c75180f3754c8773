# @package optimizer
defaults:
  - /optimizer/adamw@_here_
  - _self_

lr: 3.0e-3

# @package optimizer
defaults:
  - /optimizer/adamw@_here_
  - _self_

lr: 4.0e-3

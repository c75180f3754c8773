# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  name: whitened_net
  _target_: anyrank.models.whitened_net.WhitenedNet
  widths: [64, 256, 256]
  views: 1

# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  name: convnet
  _target_: anyrank.models.convnet.ConvNet
  widths: [32, 64, 128]

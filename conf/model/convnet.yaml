# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  name: convnet  # names runs
  _target_: anyrank.models.convnet.ConvNet  # the class
  widths: [32, 64, 128]  # the channels of each stage; each halves the resolution

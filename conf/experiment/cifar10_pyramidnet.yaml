# @package _global_
# Ten epochs, with the rate falling tenfold every second one.
defaults:
  - override /scheduler: preset/cifar10_pyramidnet
  - override /model: pyramidnet
  - override /data: cifar10

seed: 1

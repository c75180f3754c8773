# @package _global_
# The recipe of PyTorch's MNIST example.
defaults:
  - override /model: net
  - override /data: mnist

seed: 1

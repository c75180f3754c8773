# @package _global_
# The recipe of Han, Kim and Kim (2017).
defaults:
  - override /optimizer: preset/cifar10_pyramidnet_paper
  - override /scheduler: preset/cifar10_pyramidnet_paper
  - override /model: pyramidnet
  - override /data: cifar10

seed: 1

trainer:
  batch_size: 128
  max_epochs: 300

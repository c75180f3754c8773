# @package _global_
# The right answer is weight (1, 0), bias 1.
defaults:
  - override /model: linear
  - override /data: synthetic

seed: 123

trainer:
  deterministic: true

# @package _global_
# Every token weighs the same, however the batch is cut.
defaults:
  - override /task: causal_lm
  - override /model: custom
  - override /data: custom

model:
  _target_: language.tiny_gpt2

data:
  train: {_target_: language.Sums}
  test: {_target_: language.Sums, size: 13, start: 100}
  collate: {_target_: language.tokenize}

trainer:
  batch_size: 16

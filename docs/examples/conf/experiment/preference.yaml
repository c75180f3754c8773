# @package _global_
# The reference is a second copy of the starting model. It is neither trained nor saved.
defaults:
  - override /task: custom
  - override /model: custom
  - override /data: custom

model:
  _target_: language.tiny_gpt2

task:
  _target_: preference.DPO
  reference: {_target_: language.tiny_gpt2}

data:
  train: {_target_: preference.Preferences}
  test: {_target_: preference.Preferences, size: 13, start: 100}
  collate: {_target_: preference.tokenize_both}

trainer:
  batch_size: 16

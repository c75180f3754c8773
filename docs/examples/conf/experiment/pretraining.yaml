# @package _global_
# A quarter of every batch is code, although that corpus is under a fifth of the text.
defaults:
  - override /task: causal_lm
  - override /model: custom
  - override /data: custom

model:
  _target_: language.tiny_gpt2

data:
  train:
    prose: {_target_: corpora.Blocks, corpus: prose}
    code: {_target_: corpora.Blocks, corpus: code}
  weights: {prose: 3, code: 1}
  val:
    prose: {_target_: corpora.Blocks, corpus: prose, held_out: true}
    code: {_target_: corpora.Blocks, corpus: code, held_out: true}

optimized_metric: val/code/loss
optimizer:
  lr: 0.01

trainer:
  batch_size: 32
  max_steps: 300
  eval_every: 100

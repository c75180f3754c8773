# @package _global_
defaults:
  - override /model: huggingface

data:
  name: tokens
  path: null
  val_path: null
  test_path: null
  dtype: null
  max_length: null
  tokenizer: null
  train: null
  weights: null
  val: null
  test: null

# @package _global_
defaults:
  - override /model: huggingface

data:
  name: text
  path: null
  val_path: null
  test_path: null
  text: null
  target: null
  group: null
  time: null
  stratify: null
  positive: null
  tokenizer: null
  max_length: null
  pack: null
  train: null
  weights: null
  val: null
  test: null
  encoding: null
  delimiter: null
  sheet: null
  skip_rows: null

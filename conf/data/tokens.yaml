# @package _global_
defaults:
  - override /model: huggingface

data:
  name: tokens  # the source
  path: null  # a flat .npy or .bin file of token ids, a folder of those, or a pattern such as train_*.bin
  val_path: null  # optional
  test_path: null  # optional
  dtype: null  # of a .bin file's ids, such as uint16
  max_length: null  # tokens in a block; null: the model's limit, at most 1024
  tokenizer: null  # that made the ids, for predict and export; null: the model's
  train: null  # in place of path, a mixture of +data.train.NAME.path
  weights: null  # each source's share of a mixture's blocks; null: by their sizes
  val: null  # in place of val_path, several sets as +data.val.NAME.path
  test: null  # likewise

# @package _global_
defaults:
  - override /model: huggingface

data:
  name: text  # the source
  path: null  # a JSON Lines, CSV, TSV, Excel or Parquet file, or a .txt with a sample on each line
  val_path: null  # optional; with neither this nor test_path, a tenth of the rows is val
  test_path: null  # optional
  text: null  # the column that the model reads, or [A,B] for pairs of sentences; null: messages, prompt or text
  target: null  # the column with each row's class, or a list for several labels; under a language task, with its answer
  group: null  # a column whose values never straddle a split, such as an author
  time: null  # a column of dates or numbers; val is then the latest rows, and a fold trains on earlier ones
  stratify: null  # whether val and the folds keep the classes' shares; null: yes, for classes without data.time
  positive: null  # of two classes, the one that f1, auroc and ap are for; null: 1, true or yes, or else the rarer
  tokenizer: null  # a name on the hub, or a folder; null: the model's
  max_length: null  # tokens; longer plain text is split, and other rows are cut off; null: as the model allows
  pack: null  # true: join a micro-batch's samples; false: pad them; null: join or group, as is faster
  train: null  # in place of path, a mixture of +data.train.NAME.path
  weights: null  # each source's share of a mixture's samples; null: by their sizes
  val: null  # in place of val_path, several sets as +data.val.NAME.path
  test: null  # likewise
  encoding: null  # any of Python's, such as cp1252 or utf-16; null: utf-8
  delimiter: null  # what separates a CSV file's cells; null: a comma, semicolon, tab or bar
  sheet: null  # of an Excel workbook; null: the only visible one with data
  skip_rows: null  # lines to pass over at the top

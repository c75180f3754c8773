# @package _global_
defaults:
  - override /model: tabular

data:
  name: table
  path: null
  val_path: null
  test_path: null
  target: null
  drop: null
  group: null
  time: null
  stratify: null
  positive: null
  categorical: null
  numeric: null
  missing: null
  decimal: null
  date_format: null
  encoding: null
  delimiter: null
  sheet: null
  skip_rows: null

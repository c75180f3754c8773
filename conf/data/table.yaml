# @package _global_
defaults:
  - override /model: tabular

data:
  name: table  # the source
  path: null  # a CSV, TSV, Excel, Parquet or JSON Lines file
  val_path: null  # optional; otherwise a tenth of the rows is val
  test_path: null  # optional; a model other than model=tabular then trains on all rows, without val
  target: null  # the column to predict, or a list of them
  drop: null  # columns to leave out
  group: null  # a column whose values never straddle a split, such as a patient's id
  time: null  # a column of dates or numbers; val is then the latest rows, and a fold trains on earlier ones
  stratify: null  # whether val and the folds keep the classes' shares; null: yes, for classes without data.time
  positive: null  # of two classes, the one that f1, auroc and ap are for; null: 1, true or yes, or else the rarer
  categorical: null  # columns that are categories, although they look like numbers or dates
  numeric: null  # columns that are numbers, although they look like codes
  missing: null  # further texts that mark a missing value, such as [unknown,-999]
  decimal: null  # comma for 1.234,5 or point for 1,234.5; null: a point, and no thousands separators
  date_format: null  # in strptime's codes; null: any usual form that can be read in one way only
  encoding: null  # any codec of Python's, such as cp1252 or utf-16; null: utf-8
  delimiter: null  # what separates the cells; null: a comma, semicolon, tab or bar
  sheet: null  # of an Excel workbook; null: the only visible one with data
  skip_rows: null  # lines above the header; null: the header is the line that names the target

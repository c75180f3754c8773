# @package _global_
data:
  kind: regression
  train_size: 1000000
  test_size: 10000

trainer:
  max_epochs: 5

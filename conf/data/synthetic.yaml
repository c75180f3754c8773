# @package _global_
data:
  name: synthetic
  kind: images
  train_size: 2048
  test_size: 512
  image_size: 28
  channels: 1
  num_classes: 10
  mean: [0.5]
  std: [0.25]
  crop_padding: 0
  flip: false

trainer:
  max_epochs: 3

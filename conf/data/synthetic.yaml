# @package _global_
data:
  name: synthetic  # the source
  kind: images  # images (class patterns under noise and shifts) or regression
  train_size: 2048  # samples to make
  test_size: 512  # samples to make
  image_size: 28  # height and width
  channels: 1  # of each image
  num_classes: 10  # patterns
  mean: [0.5]  # subtracted from each channel, on a scale of 0 to 1
  std: [0.25]  # divides each channel
  crop_padding: 0  # pad by this many pixels, then crop back at random
  flip: false  # mirror half of the training images

trainer:
  max_epochs: 3

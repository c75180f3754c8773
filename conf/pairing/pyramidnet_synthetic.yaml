# @package _global_
data:
  image_size: 32
  channels: 3
  crop_padding: 2
  flip: true

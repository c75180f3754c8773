# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  name: whitened_net  # names runs
  _target_: anyrank.models.whitened_net.WhitenedNet  # the class
  widths: [64, 256, 256]  # the channels of each stage; each halves the resolution
  views: 1  # evaluation averages this many views: 1, 2 (mirrored too) or 6 (also shifted by a pixel)

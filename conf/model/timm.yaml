# @package _global_
defaults:
  - override /scheduler: preset/timm

model:
  name: timm
  _target_: anyrank.trainer.loop.timm_model.load
  path: null
  pretrained: true
  head_only: null

optimizer:
  # Convolutional networks with BatchNorm need a rate that would ruin a transformer or a ConvNeXt.
  lr: ${if_set:model.head_only,2.0e-3,${if_architecture:'(tf_|wide_|se|eca)?(resne|res2net|regnet|rexnet|efficientnet|mobilenet|mnasnet|ghostnet|densenet|inception_v|xception)',1.0e-3,1.0e-4}}

trainer:
  max_epochs: ${if_set:model.head_only,20,10}
  batch_size: 32
  log_every: ${if_set:model.head_only,100,10}

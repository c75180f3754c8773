# @package _global_
model:
  name: huggingface
  _target_: anyrank.trainer.loop.huggingface.load
  path: null
  task: ${task.name}
  dtype: float32
  pretrained: true
  lora: null
  head_only: null

optimizer:
  lr: ${if_set:model.head_only,1.0e-2,5.0e-5}

trainer:
  max_epochs: ${if_set:model.head_only,20,3}
  batch_size: ${if_set:model.head_only,32,8}
  clip_grad_norm: 1.0
  log_every: ${if_set:model.head_only,100,10}

# @package _global_
model:
  name: huggingface  # names runs
  _target_: anyrank.trainer.loop.huggingface.load  # the function; other keys go to from_pretrained
  path: null  # a name on the hub, or a folder
  task: ${task.name}  # decides the head: causal_lm, seq2seq or classification; else the data and the model do
  dtype: float32  # that the weights are loaded in; bfloat16 halves a frozen model under LoRA
  pretrained: true  # false: the same architecture with new weights, for pre-training
  lora: null  # keys of peft's LoraConfig, such as +model.lora.r=8
  head_only: null  # true: train a classifier's head alone, on a frozen body in eval mode

optimizer:
  lr: ${if_set:model.head_only,1.0e-2,5.0e-5}

trainer:
  max_epochs: ${if_set:model.head_only,20,3}
  batch_size: ${if_set:model.head_only,32,8}
  clip_grad_norm: 1.0
  log_every: ${if_set:model.head_only,100,10}

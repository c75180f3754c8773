# @package _global_
# One step and one evaluation batch, to see that everything connects.
trainer:
  max_steps: 1
  max_eval_batches: 1
  plot: false

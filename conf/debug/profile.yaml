# @package _global_
# A few steps under torch.profiler, and a table of where the time went.
trainer:
  profile: true
  max_steps: 8
  max_eval_batches: 1
  plot: false

# @package _global_
# One fixed batch, over and over: a sound model takes its loss close to zero.
trainer:
  overfit: true
  max_steps: 100
  log_every: 10

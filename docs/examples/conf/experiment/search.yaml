# @package _global_
# anyrank train -m --config-dir docs/examples/conf experiment=search
defaults:
  - override /hydra/sweeper: optuna

run_dir: outputs/search
optimized_metric: val/loss

data:
  val_fraction: 0.2

trainer:
  patience: 2

hydra:
  sweeper:
    n_trials: 8
    n_jobs: 1
    sampler:
      seed: 0  # the same trials each time, so that running it again skips the finished ones
    params:
      optimizer.lr: tag(log, interval(0.01, 2))

name: custom  # names runs
_target_: ???  # any torch.optim.Optimizer; add its arguments as +optimizer.alpha=0.9
lr: 1.0e-3  # the rate that the scheduler scales

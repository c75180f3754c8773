name: adadelta  # names runs
_target_: torch.optim.Adadelta  # the class
lr: 1.0  # the rate that the scheduler scales
rho: 0.9  # decay of the running averages
eps: 1.0e-6  # added under the square roots
weight_decay: 0.0  # L2 penalty

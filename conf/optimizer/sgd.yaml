name: sgd  # names runs
_target_: torch.optim.SGD  # the class
lr: 0.1  # the rate that the scheduler scales
momentum: 0.9  # decay of the velocity
nesterov: false  # Nesterov's momentum
weight_decay: 1.0e-4  # L2 penalty

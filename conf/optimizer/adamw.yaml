name: adamw  # names runs
_target_: torch.optim.AdamW  # the class
lr: 1.0e-3  # the rate that the scheduler scales
betas: [0.9, 0.999]  # decay of the two running averages
eps: 1.0e-8  # added to the denominator
weight_decay: 0.01  # decoupled from the gradient

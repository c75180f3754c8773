name: sgd
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 1.0e-4

name: plateau
factor: 0.1
patience: 10

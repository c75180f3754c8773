name: step
step_size: 1
gamma: 0.7

# @package scheduler
name: step
step_size: 2
gamma: 0.1

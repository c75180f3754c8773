name: custom  # your own schedule
_target_: ???  # a function of (step, total) that gives the factor; steps count from 0

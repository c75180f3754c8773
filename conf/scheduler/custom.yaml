name: custom  # your own schedule
_target_: ???  # an LRScheduler class, or a function of (step, total) that gives the factor; add arguments as +scheduler.T_0=500

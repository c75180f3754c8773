name: custom  # names runs
_target_: ???  # a loss function or module of (outputs, targets), or a subclass of anyrank.Task

name: custom  # names runs
_target_: ???  # from (outputs, targets) to a dict of per-sample values, with "loss" among them

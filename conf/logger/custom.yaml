_target_: ???  # a class with log(step, metrics), and optionally close()

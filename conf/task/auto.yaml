name: auto  # chosen from the first samples, and logged; for classes, it takes task.weight=balanced or a list

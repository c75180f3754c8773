name: auto  # chosen from the first samples, and logged

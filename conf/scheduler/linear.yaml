name: linear  # a line from the full rate to zero over the run

name: wsd  # the full rate, then a line to zero at the end
decay_fraction: 0.2  # the part of the run that falls

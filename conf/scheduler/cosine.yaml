name: cosine  # half a cosine wave, from the full rate to zero over the run
warmup_fraction: 0.0  # the part of the run that first rises in a line

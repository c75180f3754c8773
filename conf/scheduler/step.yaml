name: step  # the rate falls at even intervals
step_size: 1  # in epochs
gamma: 0.7  # the factor of each fall

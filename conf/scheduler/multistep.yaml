name: multistep  # the rate falls after given epochs
milestones: null  # those epochs; null: at half and at three quarters of the run
gamma: 0.1  # the factor of each fall

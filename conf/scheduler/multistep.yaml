name: multistep
milestones: null
gamma: 0.1

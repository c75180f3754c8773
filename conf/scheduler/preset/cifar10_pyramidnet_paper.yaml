# @package scheduler
name: multistep
milestones: [150, 225]
gamma: 0.1

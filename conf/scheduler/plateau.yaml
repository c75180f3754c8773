name: plateau  # torch's ReduceLROnPlateau, on optimized_metric
factor: 0.1  # the factor of each fall
patience: 10  # evaluations without improvement that are tolerated before a fall

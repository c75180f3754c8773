name: onecycle  # the rate of torch's OneCycleLR, with optimizer.lr as its peak
warmup_fraction: 0.3  # the part of the run that rises

name: fsdp  # parameters, gradients and optimizer state sharded by FSDP2

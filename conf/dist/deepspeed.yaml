name: deepspeed  # like vanilla, with the DeepSpeed engine by default

name: data_parallel  # nn.DataParallel over one process's GPUs

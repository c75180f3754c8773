name: data_parallel

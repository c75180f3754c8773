name: pipeline  # stages of layers, dist.pipeline_parallel of them

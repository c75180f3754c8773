name: ddp  # a whole model on each data rank

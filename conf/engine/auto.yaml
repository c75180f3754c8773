name: auto  # pipeline if there are stages, deepspeed under dist=deepspeed, else ddp

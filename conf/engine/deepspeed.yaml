name: deepspeed  # ZeRO; see engine.zero_stage

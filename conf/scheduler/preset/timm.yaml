# @package scheduler
name: cosine
warmup_fraction: ${if_set:scheduler.warmup_steps,0.0,0.1}

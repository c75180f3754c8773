name: causal_lm
_target_: anyrank.trainer.tasks.causal_lm

name: causal_lm  # next-token cross-entropy and perplexity
_target_: anyrank.trainer.tasks.causal_lm  # the class

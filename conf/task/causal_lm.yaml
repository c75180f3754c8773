name: causal_lm  # next-token cross-entropy and perplexity; takes +task.generate={max_new_tokens:32}
_target_: anyrank.trainer.tasks.causal_lm  # the class

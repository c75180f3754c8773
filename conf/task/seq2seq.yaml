name: seq2seq  # an encoder-decoder's cross-entropy and perplexity; takes +task.generate={max_new_tokens:32}
_target_: anyrank.trainer.tasks.seq2seq  # the class

name: seq2seq
_target_: anyrank.trainer.tasks.seq2seq

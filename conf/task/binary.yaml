name: binary  # binary cross-entropy on one logit or several labels; takes task.weight and +task.pos_weight
_target_: anyrank.trainer.tasks.binary  # the class

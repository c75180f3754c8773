name: model_loss  # the loss that the model returns; +task.count says what it is a mean over
_target_: anyrank.trainer.tasks.model_loss  # the class

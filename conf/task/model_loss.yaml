name: model_loss
_target_: anyrank.trainer.tasks.model_loss

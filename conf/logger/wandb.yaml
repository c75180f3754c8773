wandb:
  _target_: anyrank.trainer.loggers.Wandb  # the class
  project: null  # null: $WANDB_PROJECT, else anyrank
  entity: null  # the user or team; null: $WANDB_ENTITY, else your default
  name: null  # null: $WANDB_NAME, else the run folder's name
  group: null  # shows runs together; null: $WANDB_RUN_GROUP
  tags: null  # a list, such as [baseline,small]
  mode: null  # online or offline; null: $WANDB_MODE, else online
  close_timeout_s: 30  # how long the end of a run waits for the last lines to be sent

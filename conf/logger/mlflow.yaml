mlflow:
  _target_: anyrank.trainer.loggers.MLflow  # the class
  tracking_uri: null  # null: $MLFLOW_TRACKING_URI, else MLflow's local default
  experiment: null  # null: $MLFLOW_EXPERIMENT_NAME, else anyrank
  name: null  # null: the run folder's name
  tags: null  # a mapping, such as {team: vision}
  close_timeout_s: 30  # how long the end of a run waits for the last lines to be sent

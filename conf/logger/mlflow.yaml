mlflow:
  _target_: anyrank.trainer.loggers.MLflow
  tracking_uri: null
  experiment: null
  name: null
  tags: null
  close_timeout_s: 30

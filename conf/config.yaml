# `anyrank keys` says what each key means, from trainer/config/keys.yaml.

# Later entries win: a model brings its recipe, an experiment overrides that, a debug mode overrides both.
defaults:
  - _self_
  - optimizer: adamw
  - scheduler: cosine
  - task: auto
  - dist: vanilla
  - engine: auto
  - logger: null
  - model: net
  - data: synthetic
  - optional pairing: ${model}_${data}
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

seed: 0
run_dir: null
remote: null
init_from: null
imports: null
secret_keys: null
plain_keys: null
allow_changed_code: false
allow_changed_files: null
init_skip: null
freeze: null
param_groups: null
phases: null
optimized_metric: null
optimized_mode: auto

model: {}
task: {}
optimizer: {}

data:
  name: custom
  root: null
  train_size: null
  test_size: null
  val_fraction: null
  folds: null
  fold: null
  allow_changed: false
  allow_overlap: false
  from_model: [mean, std]
  cache_mb: 20480
  shuffle: null
  drop_last: null
  sampler:
    _target_: null
  batch_sampler:
    _target_: null
  transform:
    _target_: null
  eval_transform:
    _target_: null
  batch_transform:
    _target_: null

scheduler:
  name: constant
  warmup_steps: null
  min_factor: null

trainer:
  max_epochs: 10
  max_steps: null
  max_tokens: null
  max_minutes: null
  patience: null
  final_weights: null
  batch_size: 64
  micro_batch_size: null
  group_by_length: false
  eval_batch_size: null
  eval_every: null
  max_eval_batches: null
  clip_grad_norm: null
  ema: null
  skip_steps: null
  device: auto
  threads: null
  precision: auto
  eval_precision: fp32
  layout: auto
  onednn_matmul: false
  compile: false
  activation_checkpointing: false
  deterministic: false
  bitwise: false
  approximate: false
  log_every: 50
  checkpoint_every: null
  checkpoint_minutes: 5
  keep_checkpoints: 3
  plot: true
  overfit: false
  profile: false

dist:
  name: vanilla
  nproc: null
  nnodes: null
  node_rank: null
  init_method: null
  backend: null
  timeout_s: 600
  tensor_parallel: 1
  pipeline_parallel: 1
  stop_margin_s: null
  max_requeues: 20

engine:
  name: auto
  find_unused_parameters: false
  zero_stage: 2
  offload: false
  config_file: null
  config: null
  schedule: 1f1b
  stages: null

tensor_plan:
  column: []
  row: []

sweep:
  parallel: null
  halving: null
  finalists: null
  zip: null

hydra:
  output_subdir: null

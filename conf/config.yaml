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

seed: 0  # decides initial weights, sample order, augmentation and dropout
run_dir: null  # the run's folder, or a sweep's; null: a new one under outputs/
remote: null  # a URL to which the run's folder is mirrored
init_from: null  # a run folder, .safetensors file or PyTorch state dict to start from
imports: null  # modules to import in every process before the config is resolved, such as for resolvers
secret_keys: null  # patterns of further keys whose values are secret, and so neither stored nor compared
plain_keys: null  # patterns of keys that hold no secret, although their names suggest one
allow_changed_code: false  # take an earlier run, or another node, although the code that the run used differs
allow_changed_files: null  # keys that name a file which may change, such as [task.notes]
init_skip: null  # patterns of the names that init_from leaves at their initial values, such as ["head.*"]
freeze: null  # patterns of the parameters that are never trained
param_groups: null  # a list of {match, max_ndim, lr_scale, start_step, optimizer, or any optimizer option}
phases: null  # updates that take turns in each step: a list of {name, match, repeat, every, optimizer}
optimized_metric: null  # picks the best checkpoint, and is what a sweeper gets; null: val/acc, else val/loss; auto: a table's val/loss
optimized_mode: auto  # min or max; auto: by the metric's class or a plain name, such as loss or acc

data:
  root: null  # where the files are; null: $ANYRANK_DATA, else ~/.cache/anyrank
  train_size: null  # use N training samples: a fixed random part of your own data, else the first
  test_size: null  # the same for the test samples
  val_fraction: null  # hold this part of the training set out as val; 0: none
  folds: null  # for cross-validation, cut the training set into this many parts
  fold: null  # the part that is val, from 0
  allow_changed: false  # resume although the data's fingerprint has changed
  allow_overlap: false  # score held-out samples although many of them are in the training set
  from_model: [mean, std]  # what a model's pretrained_cfg decides; a key that you set leaves this list
  cache_mb: 20480  # the limit of the cache on disk, for tokens, pixels and a frozen body's outputs; 0: keep nothing
  shuffle: null  # false: every epoch has the dataset's own order
  drop_last: null  # true: leave out an epoch's last batch if it is short
  sampler:
    _target_: null  # a torch Sampler, which gives an epoch's order for all ranks together
  batch_sampler:
    _target_: null  # the same, giving whole batches
  transform:
    _target_: null  # applied to each training input; built-in images arrive as PIL images
  eval_transform:
    _target_: null  # the same for val and test
  batch_transform:
    _target_: null  # applied to the (inputs, targets) of each training micro-batch, such as MixUp

scheduler:
  warmup_steps: null  # steps over which the rate first rises in a line
  min_factor: null  # after the warm-up, the rate never falls below this part of optimizer.lr

trainer:
  max_epochs: 10  # the run ends here or at max_steps, which decides alone if you set only that; auto: by the data's size
  max_steps: null  # in optimizer steps
  max_tokens: null  # end after a language task has counted this many tokens in its loss
  max_minutes: null  # end after this much time
  patience: null  # end after this many evaluations without a better optimized_metric
  final_weights: null  # last or best: what model.safetensors and the final metrics are; null: best with patience; auto: best with a table's val
  batch_size: 64  # samples in one optimizer step, over all ranks; auto: by the data's size
  micro_batch_size: null  # samples in one forward pass; null: the batch split over the data ranks
  group_by_length: false  # put samples of like length in one micro-batch, so that less is padding
  eval_batch_size: null  # samples in one forward pass of evaluation; null: as in training, up to 256
  eval_every: null  # steps between evaluations; null: after each epoch
  max_eval_batches: null  # evaluate only the first N × (eval_batch_size or 256) samples of each split
  clip_grad_norm: null  # scale gradients down to this norm, taken over the whole model
  ema: null  # the decay of an average of the weights, such as 0.999
  skip_steps: null  # steps, counted from 1, whose batch is passed over without an update
  device: auto  # auto, cpu, mps, cuda or cuda:N
  threads: null  # CPU threads per rank; null: the node's cores, shared out
  precision: auto  # auto, fp32, tf32, bf16 or fp16
  eval_precision: fp32  # fp32, bf16 or fp16
  layout: auto  # the memory format of images: auto, contiguous or channels_last
  onednn_matmul: false  # large fp32 matrix products through oneDNN; faster on AMD CPUs with AVX-512
  compile: false  # true, or a mode of torch.compile such as reduce-overhead
  activation_checkpointing: false  # recompute activations in the backward pass, to save memory
  deterministic: false  # use deterministic kernels only
  bitwise: false  # the same bits on any number of ranks
  approximate: false  # accept a step that depends on how the batch is cut, as with a detector's loss
  log_every: 50  # steps between lines of metrics
  checkpoint_every: null  # steps between checkpoints, besides those by epoch and by the clock
  checkpoint_minutes: 5  # the longest time between checkpoints
  keep_checkpoints: 3  # how many of the newest to keep, besides the best
  plot: true  # draw curves.png
  overfit: false  # train on one fixed batch, without dropout or augmentation
  profile: false  # write a torch.profiler trace of a few steps

dist:
  nproc: null  # processes per node, where anyrank starts them
  nnodes: null  # nodes, where anyrank or you start them
  node_rank: null  # which of the nodes started by hand this is, from 0
  init_method: null  # tcp://HOST:PORT of the first node; null: the launcher's
  backend: null  # nccl or gloo; null: nccl on CUDA, gloo on the CPU
  timeout_s: 600  # how long to wait for other ranks, at the start and in each collective
  tensor_parallel: 1  # ranks that share each layer of tensor_plan
  pipeline_parallel: 1  # pipeline stages
  stop_margin_s: null  # under SLURM, save this long before the time limit; null: a quarter of it, at most 180
  max_requeues: 20  # under SLURM, how often a job may requeue itself

engine:
  find_unused_parameters: false  # ddp: keep sending gradients during the backward pass although it leaves some parameters out
  zero_stage: 2  # deepspeed: 0 to 3
  offload: false  # deepspeed: keep optimizer state, and at stage 3 parameters, in CPU memory
  config_file: null  # deepspeed: a JSON file of further settings
  config: null  # deepspeed: further settings, such as {zero_optimization: {overlap_comm: true}}
  schedule: 1f1b  # pipeline: 1f1b or gpipe
  stages: null  # pipeline: the first layer of each stage after the first; null: balanced

tensor_plan:
  column: []  # linear layers whose outputs are split; names or patterns such as blocks.*.up
  row: []  # the linear layers that take those split outputs

sweep:
  parallel: null  # jobs at a time on this machine; null: as many as the GPUs allow, and 1 on a CPU
  halving: null  # N: at each rung, only the best 1/N of the configs go on
  finalists: null  # how many configs halving trains to the end
  zip: null  # swept keys that advance together

hydra:
  output_subdir: null
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: .

# What each key and each built-in option means, for `anyrank keys`, docs/reference/keys.md and editors.
# After a change, run: python docs/generate_keys.py
#
# Defaults come from conf/. A key that no file there declares is written with its default, after a +
# if the command line needs one. A search lists first the keys that have its word earliest.

The run:
  experiment: >-
    Chooses a file that sets keys across all groups, such as your own `conf/experiment/NAME.yaml` with
    `--config-dir conf`. The file begins with the line `# @package _global_`. It overrides the model's
    recipe, and the command line overrides it.
  experiment=mnist_net: >-
    PyTorch's MNIST example, with Net and Adadelta for 14 epochs. That example's weights load into it.
  experiment=mnist_fast: One epoch of a small `convnet` on MNIST, tuned for accuracy in little time.
  experiment=cifar10_fast: A `convnet` on CIFAR-10, tuned for accuracy in about five minutes on two CPU cores.
  experiment=cifar10_muon: >-
    `whitened_net` with Muon on CIFAR-10, after Keller Jordan's airbench. It is more accurate than
    `cifar10_fast`, in less time on a CPU. Its evaluation averages each image with its mirror image.
  experiment=cifar10_94: >-
    The same as `cifar10_muon` at airbench's size, aimed at 94% in seconds on one GPU. Its evaluation averages
    six views of each image. It has not been run to its end.
  experiment=cifar10_pyramidnet: >-
    PyramidNet-110 on CIFAR-10 for ten epochs, with the rate falling tenfold every second one.
  experiment=cifar10_pyramidnet_paper: PyramidNet-110 on CIFAR-10 for the 300 epochs of Han, Kim and Kim (2017).
  experiment=linear_regression: One linear layer on made-up data, which should find weight (1, 0) and bias 1.
  seed: >-
    The random seed, which decides the initial weights, the order of the samples, augmentation and dropout.
    The validation split and the folds are the same for every seed. Reports average over runs that differ
    only in their seed.
  run_dir: >-
    The output folder of the run, or of the sweep. With null, a new folder is made under `outputs/`. The same
    command with the same `run_dir` resumes an interrupted run, and does nothing for a finished one. A folder
    that holds another experiment or another program's results is refused.
  remote: >-
    A bucket to which the folder of the run or sweep is mirrored, as in `remote=s3://lab/runs/first`, and from
    which it is restored where it is missing or behind. So the same command goes on from the newest checkpoint
    on any machine, such as a spot instance. `gs://`, `az://` and `file://` work too, and credentials come from
    the environment. Without `run_dir`, the local folder is `outputs/NAME_HASH`. A URL that holds a password or
    a signature is refused.
  optimized_metric: >-
    The metric that picks the best checkpoint and ranks runs, such as `val/loss` or `val/auroc`. Early
    stopping, `scheduler=plateau`, halving and Optuna follow it too. The default is `val/acc`, or `val/loss` where there is no
    accuracy. `model=tabular` sets `auto`, which means `val/loss`. The test set chooses nothing
    unless you name one of its metrics here.
  optimized_mode: >-
    Whether `optimized_metric` is minimised or maximised. With `auto`, a torchmetrics class says which, and
    so does a plain name, such as `loss`, `error`, `mse`, `acc`, `f1`, `auc` or `iou`. For any other metric,
    set `min` or `max`.
  init_from: >-
    Pretrained weights to start from, for fine-tuning or transfer learning. It takes the path or URL of a run, a
    checkpoint, a `.safetensors` file or a file of `torch.save`, and runs no code in them. It takes no sweep.
    The names must match the model's, apart from a shared prefix such as `module.` and those in `init_skip`. The
    optimizer starts afresh.
  init_skip: >-
    Patterns of the weights that `init_from` leaves at their initial values, as in `'init_skip=["head.*"]'`.
    Use it for a new head, such as after a change of the classes or of a table's columns.
  freeze: >-
    Patterns of the parameters that are frozen and never trained, as in `'freeze=["embeddings.*"]'`. They are
    `fnmatch` patterns of the plain model's names, and one that matches nothing is an error. As with
    `requires_grad=False` in torch, a frozen BatchNorm still updates its running statistics, and dropout stays on.
  +metrics: >-
    Further metrics by name, such as those of torchmetrics, as in
    `'+metrics.kappa={_target_:torchmetrics.CohenKappa,task:multiclass,num_classes:10}'`. Each is computed
    over the whole split from the task's `metric_inputs`, and is logged as `val/NAME` and `test/NAME`. A result
    for each class, or a dict, gives `NAME_0` or `NAME_KEY`. Prefer the built-in `f1`, `auroc`, `ap`,
    `balanced_acc` and `r2`, since torchmetrics gives 0 for a value that is undefined.
  +callbacks: >-
    Your own subclasses of `anyrank.Callback` by name, as in `+callbacks.norm._target_=mine.WeightNorm`.
    Their hooks run on every rank, and their state is saved in checkpoints.
  +vars: >-
    Values of your own, for interpolation. After `+vars.width=64`, any key can be `${vars.width}`.
  imports: >-
    Modules to import before the config is resolved, as in `imports=[resolvers]` for one that registers
    OmegaConf resolvers. They are imported in every process, and whenever the run is resumed, evaluated or loaded.
  secret_keys: >-
    Patterns of further keys that hold secrets, as in `secret_keys=[data.train.ticket]`. A secret reaches
    your code, but is never stored, shown or compared. Keys and variables with names such as `password`,
    `api_key` or `HF_TOKEN`, and passwords in URLs, are secret already.
  plain_keys: >-
    Patterns of keys that hold no secret although their names suggest one. Their values are then stored, and
    they tell experiments apart.
  allow_changed_code: >-
    Goes on with a run, or accepts a finished one, although a module of yours that it imported has changed.
    It also accepts nodes whose code differs. `anyrank resume` uses your current code without it.
  allow_changed_files: >-
    The keys whose files may have changed since the run began, as in `allow_changed_files=[init_from]`. A run
    otherwise pins each file that its config names by a checksum, and is refused if one differs.
  debug: Chooses a short run that helps to find a fault. It overrides the model's recipe and the experiment.
  debug=dry_run: Runs one training step and one batch of evaluation, to see that everything connects.
  debug=overfit: >-
    Overfits one fixed batch for 100 steps. A sound model takes its loss close to zero.
  debug=profile: Profiles eight steps, as `trainer.profile` describes.

Training:
  trainer.max_epochs: >-
    The number of epochs to train for. The run ends here or at `trainer.max_steps`, whichever comes first, and
    the schedule stretches over that length. Most models bring their own number, and `auto` chooses 4 to 60 by
    the size of the training set. Raise it to extend a finished run.
  trainer.max_steps: >-
    The number of optimizer steps, or iterations, to train for. If you set it and not `trainer.max_epochs`,
    the default number of epochs does not apply. A stream or a sampler without a length needs it.
  trainer.max_tokens: >-
    A budget of tokens, as in `trainer.max_tokens=1e9`. The run ends with the step that reaches it, and the
    schedule stretches over those steps. It counts the tokens in the loss, so a block of 1,024 counts 1,023. It
    needs `task=causal_lm` or `seq2seq`, and data that is no stream.
  trainer.max_minutes: >-
    A time budget in minutes of training over all attempts, after which the run is evaluated and finishes with
    its weights. It only cuts short the length that the other limits give, over which the schedule still
    stretches. A run takes at least one step, and a fork counts from zero. Resume with more minutes to go on as
    if the run had never stopped. It does not combine with `sweep.halving`.
  trainer.patience: >-
    Early stopping, which ends the run after this many evaluations without a better `optimized_metric`. It needs a
    validation split. The run then ends with its best weights, unless you set `trainer.final_weights=last`.
  trainer.final_weights: >-
    Whether `model.safetensors` and the final metrics are those of the last step or of the best evaluation.
    With null they are the best if `trainer.patience` is set, and with `auto` if a table has a validation
    split. To change your mind afterwards, run `anyrank resume RUN trainer.final_weights=last`.
  trainer.batch_size: >-
    The global batch size, which counts the samples of one optimizer step over all ranks. So the experiment
    stays the same on any number of GPUs. Some models bring their own size, and `auto` chooses up to 4,096 by
    the size of the training set.
  trainer.micro_batch_size: >-
    Gradient accumulation follows from this number of samples in one forward pass, so lower it to save memory.
    With null, the batch is split evenly over the ranks, and the size is halved if the device runs out of
    memory. The loss and the gradient stay those of the whole batch, but BatchNorm sees each micro-batch. Runs
    with the same value have the same dropout on any number of ranks.
  trainer.group_by_length: >-
    Sorts each batch by length before it is cut into micro-batches, by default at least four, so that less of
    it is padding. Each step has the same samples and the same gradient. It is for text and for a collate
    function that pads. Give your dataset a `lengths` list, or the samples are measured at each start.
  trainer.clip_grad_norm: >-
    Gradient clipping, which scales the gradients down to this norm, taken over the whole model. The norm is
    logged as `train/grad_norm`.
  trainer.ema: >-
    The decay of an exponential moving average (EMA) of the weights, such as 0.999, as in
    `torch.optim.swa_utils`. It adds the metrics `val/ema_…` and `test/ema_…`, the file `ema.safetensors`, and
    the choice `--weights ema`. Under LoRA, that file holds only the trained tensors.
  trainer.skip_steps: >-
    The steps, counted from 1, whose batch is passed over without an update, such as one that causes a loss
    spike or a NaN. The schedule still moves on. Set it with `anyrank fork`.
  trainer.approximate: >-
    Accepts a step whose result depends on how the batch is cut over ranks and micro-batches, which is
    otherwise refused. Each micro-batch's loss is then weighed by its count, and state follows the first rank.
    A two-stage detector such as Faster R-CNN needs it. Reports mark such a run.
  trainer.deterministic: >-
    Makes a run on a GPU reproducible, by using deterministic kernels only. It also switches off cuDNN's
    tuning, and TF32 unless you set `trainer.precision=tf32`. CPU kernels are deterministic without it.
  trainer.bitwise: >-
    Gives bit-identical, reproducible weights on any number of ranks of the same kind of hardware. It fixes
    one thread for each rank and micro-batches of a quarter of the batch, unless you set `trainer.threads` and
    `trainer.micro_batch_size`. It needs memory for up to two more copies of the gradients. It needs
    `engine=ddp`, without `trainer.compile` or tensor parallelism.
  trainer.overfit: Trains on one fixed batch, without dropout or augmentation. `debug=overfit` sets it.

Evaluation, logs and checkpoints:
  trainer.eval_every: >-
    The validation interval, in steps. With null, the held-out data is evaluated after each epoch, and it
    always is at the end. Early stopping and the best checkpoint follow these evaluations.
  trainer.eval_batch_size: >-
    The samples in one forward pass of evaluation. With null it is as many as in training and at most 256,
    and it is halved if memory runs out. For a task with `combine`, it is the batch that the loss is taken over.
  trainer.max_eval_batches: >-
    Limits each evaluation to the first batches of each held-out split. A batch here has
    `trainer.eval_batch_size` samples, or 256 if that is null.
  trainer.log_every: >-
    The logging interval, in steps. Each line of `metrics.jsonl` has the means since the line before.
  trainer.checkpoint_every: >-
    Saves a checkpoint every so many steps. One is also saved after evaluations, by
    `trainer.checkpoint_minutes`, on an interruption and at the end.
  trainer.checkpoint_minutes: The longest time between two checkpoints, in minutes.
  trainer.keep_checkpoints: >-
    How many of the newest checkpoints stay on disk. The best one stays too, and so does the one that a fork
    began with. `anyrank clean` deletes a finished run's others, and keeps its last.
  trainer.plot: Draws the loss, the metrics and the rate into `curves.png` in the run's folder.
  trainer.profile: >-
    Runs the profiler of torch for a few steps, and writes `trace.json` for Perfetto. The run ends with a table
    of the seconds that it spent in loading, waiting for data, training, evaluation and checkpoints.

Devices and speed:
  trainer.device: >-
    Where to train. `auto` takes a GPU for each rank, or else the CPU, while `cuda` and `cuda:N` never fall
    back to the CPU. ROCm's GPUs count as `cuda`. Apple's GPU is `mps`, which `auto` never takes, and which
    runs one rank without FSDP or DeepSpeed.
  trainer.threads: >-
    The CPU threads of each rank. With null, `OMP_NUM_THREADS` decides, or else the ranks share the node's
    cores. Another number can change the last bits of a result.
  trainer.precision: >-
    Mixed precision (AMP), where `bf16` and `fp16` mean autocast over fp32 weights, and `tf32` allows TF32 in
    CUDA's matrix products. `auto` takes bf16 on Ampere or later and on a CPU with bf16 instructions, and fp16
    on Volta and Turing. It stays in fp32 for a small model, and for a loss that is not known to compare
    logits, such as a regression or a loss of your own. The log says what it chose, and a resumed run keeps that.
    In fp16, a step whose gradients overflow is skipped, as by torch's `GradScaler`.
  trainer.eval_precision: >-
    The precision of evaluation. In fp32, the metrics are those that the saved weights give. `bf16` is faster
    where evaluation takes much of the run.
  trainer.layout: >-
    The memory format of images. `auto` takes `channels_last` for a model with 2-D convolutions that runs in
    it, except on CUDA in fp32.
  trainer.compile: >-
    Compiles the model with `torch.compile`, with `true` or in one of its modes. It needs a compiler, takes
    time at the start, and gains little on a CPU. It works under `engine=ddp`, and under `fsdp` without CUDA
    graphs. It does not combine with tensor parallelism, `trainer.bitwise` or `trainer.onednn_matmul`.
  trainer.activation_checkpointing: >-
    Gradient checkpointing, which saves memory by recomputing activations in the backward pass. A
    `Sequential` is recomputed in about √n segments, a `ModuleList` block by block, and a pipeline stage as a
    whole. It changes no result. It works under every engine but `data_parallel`.
  trainer.onednn_matmul: >-
    Computes large fp32 matrix products with oneDNN, which takes about half of MKL's time on an AMD processor
    with AVX-512. It changes only the rounding. Every product then passes through Python, so a small model loses time.

Models:
  model: >-
    Chooses the model, which also brings its recipe of optimizer, schedule, batch size and epochs. Its
    constructor gets `input_shape`, `in_channels`, `in_features`, `num_classes`, `num_outputs` and `class_names`
    from the data, if it asks for them. Add any other argument with a plus, as in `+model.width=64`.
  model=custom: >-
    Your own `nn.Module`, or one from a library, as in
    `model=custom model._target_=torchvision.models.resnet50`. It trains with AdamW and a cosine schedule.
  model=timm: >-
    A pretrained image classifier from timm, with a new head for your data. The model decides the images'
    size and normalisation, unless you set them. Further keys go to `timm.create_model`, as in
    `+model.drop_path_rate=0.1`. It needs the extra `timm`.
  model=huggingface: >-
    A pretrained model from Hugging Face transformers, such as a language model (LLM) or BERT, with the head that
    the task needs. Further keys go to its config or to `from_pretrained`, as in `+model.num_hidden_layers=2`.
    A checkpoint whose weights do not fit is refused, unless you add `+model.ignore_mismatched_sizes=true`. It
    needs the extra `text`.
  model=tabular: >-
    The default for tables, which is an ensemble of small perceptrons in one module, after TabM and RealMLP. Its
    batch size and epochs follow the number of rows, and it ends with the weights of the lowest `val/loss`.
    `engine=pipeline` and tensor parallelism need `model=mlp` instead.
  model=mlp: One plain multilayer perceptron, on standardised numbers and embedded categories.
  model=linear: One linear layer, for linear or logistic regression.
  model=net: The small convolutional network of PyTorch's MNIST example.
  model=convnet: A small convolutional network with BatchNorm, which learns small images quickly.
  model=whitened_net: A convolutional network that begins by whitening the image's patches, after airbench.
  model=resnet18: ResNet-18 with new weights. For pretrained ones, use `model=timm`.
  model=pyramidnet: PyramidNet, a residual network for small images whose width grows with each block.
  model.name: >-
    The model's label in folders' names and in reports. A name that you set also goes to a constructor that
    has such an argument.
  model._target_: >-
    The class or function that builds the model, as `module.Name`. The module may lie in the working
    directory or be installed.
  model.path: >-
    The pretrained model, as a repository on the Hugging Face Hub or a folder. Under `model=timm` it may also
    be timm's name, such as `resnet18.a1_in1k`. The run pins the commit or the checksum of its weights.
  model.pretrained: Set it to false for the same architecture with random weights, to train from scratch.
  model.head_only: >-
    Trains only a classifier's head, as a linear probe on a frozen body in eval mode. It brings a higher rate,
    more epochs and no augmentation. The body runs once for each sample and its outputs are cached, so this is
    much quicker than fine-tuning, and usually less accurate. With augmentation, transforms, samplers,
    `data=custom`, a task of your own or another engine than DDP, the body runs in every step.
  model.lora: >-
    Trains a LoRA adapter on the frozen model, as in `+model.lora.r=8`. All keys below it go to peft's
    `LoraConfig`. An adapter needs a higher rate than the default, such as `optimizer.lr=2e-4`.
  model.dtype: >-
    The type in which the pretrained weights are loaded. Under LoRA, `bfloat16` halves the memory of the frozen
    model. Weights that are trained always have an fp32 copy.
  model.task: >-
    Decides the pretrained model's head, for `causal_lm`, `seq2seq` or `classification`. It follows `task`,
    and with any other value the data and the model decide.
  +model.revision: >-
    The branch, tag or commit of a model on the Hugging Face Hub. anyrank looks the commit up when the run
    begins, and every later command loads that one.
  model.widths: >-
    The sizes of the hidden layers of `mlp` and `tabular`. For `convnet` and `whitened_net` they are the
    channels of the stages, each of which halves the resolution.
  model.dropout: The dropout rate after each hidden layer.
  model.embedding_size: >-
    The length of the embedding of each column of a table. `model=mlp` embeds only categories, and
    `model=tabular` numbers too.
  model.members: >-
    The size of the ensemble. Each member has its own loss, and their probabilities or amounts are averaged.
  model.column_dropout: >-
    The dropout rate for whole columns. With null it is 0 for a table with few columns for its rows, and up to
    0.3 for a wide one.
  +model.category_sizes: >-
    The number of categories in each column, which anyrank fills in for `tabular` and `mlp`. With
    `'+model.category_sizes=[]'` they get the categories one-hot instead, which `data.batch_transform` needs.
  model.conv_dropout: The dropout rate after the convolutions.
  model.fc_dropout: The dropout rate between the linear layers.
  model.depth: The number of layers, which must be 6n + 2, or 9n + 2 with `model.bottleneck`.
  model.alpha: The channels that the network gains from its first block to its last.
  model.bottleneck: Uses blocks of three convolutions instead of two.
  model.views: >-
    Test-time augmentation, in which evaluation averages this many views of each image. It is 1, or 2 with the
    mirror image, or 6 with shifts by a pixel as well.

Data:
  data: >-
    Chooses where the samples come from, as in `data=table data.path=FILE data.target=COLUMN` or
    `data=image_folder data.root=FOLDER`. Each source has keys of its own, and refuses those of the others.
  data=table: >-
    Tabular data of numbers, dates and categories, in a CSV, TSV, Excel, Parquet or JSON Lines file. It needs
    `data.path` and `data.target`, and the extra `tables`. Every rank holds the whole table in memory.
  data=image_folder: >-
    Your own images below `data.root`, in a folder for each class or with a table in `data.labels`. The class
    folders may lie in `train/`, `val/` and `test/`. JPEG, PNG, BMP, GIF, PNM, TIFF, WebP, AVIF and JPEG 2000
    are read, up to Pillow's limit of 179 million pixels each.
  data=text: >-
    Chats, prompts with completions, preferences, labelled text or plain text, in the file of `data.path`. It
    is tokenised once, into the cache. It needs the extra `text`.
  data=tokens: Flat files of token ids, for pre-training. They are read in place, in blocks of `data.max_length`.
  data=custom: >-
    Your own PyTorch `Dataset` or `IterableDataset`, named by `data.train._target_`. A sample is a pair
    `(input, target)`, a longer tuple, a dict, or anything that your collate function takes.
  data=mnist: The MNIST digits, which are downloaded if they are missing.
  data=fashion_mnist: Fashion-MNIST, which is downloaded if it is missing.
  data=cifar10: CIFAR-10, which is downloaded if it is missing.
  data=cifar100: CIFAR-100, which is downloaded if it is missing.
  data=synthetic: Made-up images or a regression, which need no files and are the same for every seed.
  data.name: The source that reads the data. Choose it with `data=NAME`, which also brings that source's keys.
  data.root: >-
    The data folder, which holds the images of `data=image_folder`, or the files of MNIST and CIFAR. Only an
    image folder may be a URL. With null, MNIST and CIFAR are looked for in `$ANYRANK_DATA`, or else in
    `~/.cache/anyrank`, which may be read-only. For text, it is where the cache goes.
  data.path: >-
    The file to train on, or its URL. A folder of images goes in `data.root` instead.
    A table is a CSV, TSV, Excel, Parquet or JSON Lines file, and text may also be a
    `.txt` with a sample on each line. Tokens are a `.npy` or `.bin` file, a folder of up to 1,000 of them, or a
    local pattern such as `train_*.bin`. Token files with `val` or `test` in their names become those splits.
  data.target: >-
    The label column, which the model learns to predict. Text, truth values and two whole numbers are classes,
    and other numbers are amounts for a regression. A list such as `[toxic,spam]` gives multi-label
    classification, or several amounts. Rows without a target are left out, and under a language task the
    column holds the answer.
  data.positive: >-
    The positive class of two, for which `f1`, `auroc` and `ap` are computed. With null it is `1`, `true` or
    `yes`, and otherwise the rarer class. The log names it.
  data.num_classes: >-
    The number of classes. With null, it comes from your dataset's `classes`, or from reading up to 200,000 of
    its targets. A stream without `classes` needs it.
  data.kind: >-
    What the synthetic data is. `images` are class patterns under noise and shifts, and in `regression` the
    target is the first input plus 1. `model=linear` chooses `regression`.
  data.download: Fetches missing files into `data.root`. They are kept only if they have the official checksum.
  data.mirror: A base URL to download from in place of the official host, with `https://`, `http://` or `file://`.
  data.download_timeout_s: >-
    The time limit for the whole download, in seconds. It includes any wait for another process's download.
  data.cache_mb: >-
    The size limit of the cache on disk for decoded images, tokens and a frozen body's outputs, in megabytes. It
    lies in `cache/` under `$ANYRANK_DATA` or `~/.cache/anyrank`, and you may delete it. Beyond the limit, the
    entries that were used longest ago go, and images that do not fit are decoded in each epoch. With 0, nothing
    is kept, and tokens and a body's outputs go into a temporary file.
  data.allow_changed: >-
    Resumes although the content of the data has changed since the run began. It also lets `predict` and
    `evaluate` go on with a column that is empty or unseen in every row.

Splits and cross-validation:
  data.val_fraction: >-
    The validation split, as the part of the training set that is held out, the same for every seed. With null,
    a tenth is held out of a table, text or image folder that comes without held-out data, and nothing of any
    other source. With 0, the training set stays whole. Copies of a row stay on one side of the split.
  data.folds: >-
    The number of folds for k-fold cross-validation, which are the same for every seed. Sweep over them, as in
    `-m data.folds=5 'data.fold=range(5)'`, and average with `anyrank report --over data.fold`.
  data.fold: The fold that is held out as `val`, counted from 0. It needs `data.folds`.
  data.stratify: >-
    Whether to stratify, so that `val` and the folds keep the classes' shares, as far as groups allow. With null,
    classes are stratified unless `data.time` is set. With several labels, a row counts for its rarest one. A
    class with fewer rows than there are folds is missing from some of them.
  data.group: >-
    A column whose values never straddle a split, such as a patient's id, as in scikit-learn's `GroupKFold`.
    This prevents leakage between related rows, also in `evaluate` and after `init_from`.
    The column is no input, and rows without a value are one group.
  data.time: >-
    A column of dates or numbers, for a time series. `val` is then the latest rows, and each fold trains only
    on what precedes it, as in scikit-learn's `TimeSeriesSplit`. A table's column stays an input unless you
    name it in `data.drop`. With `data.group` too, `val` has only the latest rows of groups that training never saw.
  data.val_path: >-
    A file of validation data, or its URL, in the same form as `data.path`. All of `data.path` is then trained
    on.
  data.test_path: >-
    A file of test data, or its URL, in the same form as `data.path`. No validation split is cut beside it,
    unless you set `data.val_fraction` or use `model=tabular`, which needs one to choose its best epoch.
  data.train_size: >-
    Trains on a subset of this many samples. They are a fixed random part of your own data, which may be
    sorted by class, and the first ones of a built-in set. For synthetic data it is the number to make.
    A `val` that anyrank cuts comes out of them, so give a learning curve its own, as with `data.val_path`.
  data.test_size: >-
    Scores at most this many samples of the test set, or of `val` if there is none. They are chosen as for
    `data.train_size`. It makes no test split, for which a table needs `data.test_path`. Without a test set, it
    shortens the validation set that the data brings.
  data.allow_overlap: >-
    Scores a held-out set although over a tenth of it is in the training data, which is otherwise refused as
    leakage. The usual causes are one dataset given twice, and `random_split` without a seeded generator.

Tables and their files:
  data.drop: >-
    The columns to leave out of the model's inputs. Ids, row numbers, empty columns and text that differs in
    every row are left out already. Names match whatever their letter case, spaces and underscores.
  data.categorical: >-
    The columns to read as categories, although they look like numbers, dates or ids. Each category gets an
    embedding, and those that training saw once or never share one. Name the target here to keep spellings
    such as `yes` and `Yes` apart.
  data.numeric: >-
    The columns to read as numbers, although they look like codes or ids. Name a real measurement here if it
    was refused for giving the answer away.
  data.missing: >-
    Further marks of missing values in any column, as in `data.missing=[unknown,-999]`. An empty cell is
    always missing. Among numbers and dates, so are `NA`, `N/A`, `#N/A`, `NaN`, `NaT`, `null`, `none`, `?`,
    `-` and `.`, and any other word is refused with its row.
  data.decimal: >-
    The decimal mark, which is `comma` for 1.234,5 and `point` for 1,234.5. With null, numbers have a point and
    no thousands separators.
  data.date_format: >-
    The form of dates in the codes of `strptime`, as in `data.date_format='"%d/%m/%y"'`. With null, any usual
    form is read, unless either the day or the month could come first.
  data.encoding: The file's encoding, as any of Python's codecs, such as `cp1252` or `utf-16`. With null it is UTF-8.
  data.delimiter: The separator between the cells of a CSV file. With null, a comma, semicolon, tab or bar is found.
  data.sheet: >-
    The sheet of an Excel workbook. It is needed only for a hidden sheet, or if several visible ones hold data.
  data.skip_rows: >-
    The number of lines above the header. With null, the header is the line that names the target.

Images:
  data.labels: >-
    A table with a row for each image, in place of class folders. It may be a URL. `data.target`, `data.group`
    and the other keys of tables then apply, so several labels and amounts work. Images without a row or a label
    are left out. A row is refused if its file is missing, lies outside `data.root`, or has another row.
  data.file: The column of `data.labels` that has each image's path below `data.root`. With null it is `file`.
  data.image_size: >-
    The resolution, as the side of the square that images are resized and cropped to. With null it is the size
    that a timm model was trained on, or else the images' usual size, at most 224. A `data.transform` gets whole
    images unless this is set.
  data.channels: The channels of each image, which are 3 for colour (RGB) and 1 for greyscale.
  data.mean: >-
    The mean for normalisation, which is subtracted from each channel on a scale of 0 to 1. Give one value, or
    one for each channel. Unless you set it, a model with a `pretrained_cfg` decides it.
  data.std: The standard deviation for normalisation, which divides each channel. It is chosen as `data.mean` is.
  data.from_model: >-
    Which of `mean` and `std` a model's `pretrained_cfg` decides. A key that you set leaves this list, and null
    switches it off. So does a `data.transform` without a `data.eval_transform` or the reverse, except under `model=timm`.
  data.augment: >-
    Data augmentation by random resized crops of 35% to 100% of each training image, and by flips. With null it
    is on for `model=timm`, unless `model.head_only` or `data.transform` is set. The cache then keeps each image
    whole, with up to three times the input's pixels.
  data.flip: >-
    Flips half of the training images horizontally at random, or with `alternate`, each image in every other
    epoch. `data.augment` makes true the default. Set it to false where left and right matter.
  data.crop_padding: Random crops, which pad each training image by this many pixels and crop it back to its size.

Text and tokens:
  data.text: >-
    The column of text that the model reads, or `[A,B]` for pairs of sentences. With null, the rows have
    `messages`, `prompt` and `completion`, `chosen` and `rejected`, or `text`.
  data.tokenizer: >-
    The tokenizer, as a name on the Hugging Face Hub or a folder. With null it is the model's, so a model of
    your own needs it. The run keeps a copy, with its chat template, which all later commands use.
  data.max_length: >-
    The sequence length in tokens. Longer plain text is split into samples of this length, and other rows are
    truncated. With null, plain text and token files get blocks of up to 1,024, and other rows stay whole up to
    the model's limit, at most 8,192. If over a quarter of the training rows would then lose text, the run is
    refused until you set it.
  data.pack: >-
    Sequence packing, which joins the samples of a micro-batch into one row in place of padding them. The
    gradient is that of the padded batch. Only `task=causal_lm` packs, after a trial has shown that the samples
    do not see each other, and otherwise they are grouped by length. With null, packing also needs `sdpa` or
    flash attention, and with false, each batch is padded.
  data.dtype: The type of the token ids in a `.bin` file, such as `uint16`. A `.npy` file knows its own.

Your own datasets:
  data.train: >-
    The training set, as in `data.train._target_=mine.Scans +data.train.split=train`. It is a map-style dataset,
    or an `IterableDataset` for streaming. For a mixture of up to 1,000 sources, name each, as in
    `+data.train.NAME._target_=…`. Under `data=text` and `data=tokens`, a source is `+data.train.NAME.path=…`,
    in place of `data.path`.
  data.val: >-
    The validation set, which is optional and is given as `data.train` is. Several sets, named as in
    `+data.val.NAME._target_=…`, are logged as `val/NAME/loss`. The first in alphabetical order then picks the
    best checkpoint, unless `optimized_metric` names another.
  data.test: The test set, which is optional and is given as `data.val` is.
  data.weights: >-
    Each source's share of the samples of a mixture, as in `+data.weights={prose:3,code:1}`. Give every source
    a weight, where 0 switches it off. With null, the shares follow the sources' sizes. A small source is
    shuffled again and repeats while a large one goes on.
  data.collate: >-
    The `collate_fn`, which makes a micro-batch from a list of samples, as in `data.collate._target_=mine.pad`.
    Without one, torch's default is used, with float64 turned into float32.
  data.transform: >-
    A transform or augmentation of your own for each training input, as in `data.transform._target_=mine.augment`.
    Built-in images arrive as PIL images, and it replaces their augmentation and normalisation. Its random
    draws are seeded for each sample, so they resume exactly. One that prepares the inputs, as a normalisation
    does, is refused without a `data.eval_transform`.
  data.eval_transform: >-
    The transform for `val`, `test` and `anyrank predict`, which is given as `data.transform` is. It also
    serves the samples that `data.val_fraction` holds out.
  data.batch_transform: >-
    A transform for the `(inputs, targets)` of each training micro-batch on the device, such as torchvision's
    MixUp or CutMix. Name it in `data.batch_transform._target_`. It gets `num_classes` if it asks for it.
  data.num_workers: >-
    The DataLoader workers of each rank. They read your own dataset, apply transforms, and decode images that
    the cache cannot hold. The result is the same with any number. With a transform on other data, add it as
    `+data.num_workers=4`.
  data.shuffle: Set it to false to keep the dataset's own order. With null, each epoch is a new shuffle.
  data.drop_last: >-
    Leaves out an epoch's last batch if it is short. Otherwise that batch is trained on, with the mean over
    its own samples.
  data.sampler: >-
    A torch `Sampler` or a function that returns one, named in `data.sampler._target_`, such as a
    `WeightedRandomSampler` that oversamples against class imbalance. It gets `dataset`, `data_source` and
    `batch_size` if it asks for them. It gives the order for all ranks together, so a `DistributedSampler` is
    refused. The whole run's order is drawn at the start, and cannot depend on training.
  data.batch_sampler: >-
    A sampler that gives whole batches, such as P classes by K samples or a budget of tokens. It is named as
    `data.sampler` is. `trainer.batch_size` then only decides into how many micro-batches a batch is cut.
  data.lanes: >-
    The number of independent readers, or shards, of a stream whose constructor takes `lane` and `lanes`, or of
    one from the `datasets` library. With null there is one. Each lane fills a part of every batch, so the
    result does not depend on ranks or workers. Choose a multiple of the most ranks times workers that you will
    use, up to the batch size.

Tasks and losses:
  task: Chooses the loss function, and the values that are logged beside it.
  task=auto: >-
    Follows a table or a file of text, and otherwise looks at the first samples. It takes `classification` for
    whole-number targets, `regression` for floats, and `model_loss` or `causal_lm` for dicts. It logs its choice,
    and refuses where it cannot tell.
  task=classification: >-
    Cross-entropy on logits with the classes on axis 1, and accuracy. It takes a class for each sample, a
    class for each position as in segmentation, or soft targets.
  task=binary: Binary cross-entropy on one logit, or on several for multi-label classification, and accuracy.
  task=regression: A regression, with the loss that `task.loss` names.
  task=causal_lm: >-
    Next-token cross-entropy and perplexity, for a causal language model. It shifts the labels, and every
    counted token weighs the same. A model that sees the tokens that it is to predict is refused.
  task=seq2seq: Cross-entropy and perplexity for an encoder-decoder such as T5, whose labels need no shift.
  task=model_loss: >-
    The loss that the model returns itself, as a scalar, `out["loss"]`, `out.loss` or a dict of losses to add up.
    It does not run under `engine=pipeline` or `data_parallel`.
  task=custom: Your own loss or `anyrank.Task`, named by `task._target_`. Add its arguments with a plus.
  task.name: The task's label in reports.
  task._target_: >-
    A loss function or module of `(outputs, targets)`, such as `torch.nn.L1Loss`, or a subclass of
    `anyrank.Task`. A loss returns a value for each sample, their mean, or a dict that holds `"loss"`.
  task.weight: >-
    Class weights against class imbalance, under `task=auto`, `classification` and `binary`. `balanced` weighs
    each class by the inverse of its share of the training set, and a list such as `[1,20]` has the classes
    sorted by name, or the negative and then the positive one under `task=binary`. The log shows each class's
    weight. Weights raise the probabilities of rare classes above their true rates, and you do not
    need them to rank imbalanced data. Losses under different weights do not compare, so reports do not rank by
    them, and halving and Optuna refuse to. In a sweep over weights, name an `optimized_metric` such as
    `val/ap`.
  +task.pos_weight: >-
    The weight of the positive class under `task=binary`, as in torch's `BCEWithLogitsLoss`. Give one number,
    or one for each label.
  +task.label_smoothing=0.0: The label smoothing of `task=classification`, as in `F.cross_entropy`.
  +task.ignore_index=-100: >-
    The target that `task=classification` leaves out of the loss and the accuracy, such as the void label 255
    in segmentation.
  +task.loss: >-
    The loss of `task=regression`, which is `mse`, `mae`, `huber`, or the Euclidean `distance` for each sample.
    With null it is `mse` for the amounts of a table, and otherwise `distance`.
  +task.delta: The threshold of the Huber loss, in the target's own units. It needs `+task.loss=huber`.
  +task.count=auto: >-
    What the loss of `task=model_loss` is a mean over, which is `samples`, `labels` that are not -100, or
    `next_tokens`. anyrank needs it to add up micro-batches and ranks exactly. `auto` is a guess, which is
    logged and checked.
  +task.generate: >-
    Text generation in each evaluation of `causal_lm` or `seq2seq`, as in `+task.generate.max_new_tokens=32`. It
    logs `exact_match`, and gives the texts to your metrics. The keys are those of transformers'
    `GenerationConfig`, decoding is greedy by default, and `anyrank predict` follows them too. It does not run
    under `engine=pipeline` or `data_parallel`.

Optimizers:
  optimizer: >-
    Chooses the optimizer, in place of the one that the model brings. Add any other argument of its class with
    a plus, as in `+optimizer.amsgrad=true`. For a class that has no option, write
    `optimizer=custom optimizer._target_=torch.optim.Adam`.
  optimizer=adamw: Adam with decoupled weight decay, as `torch.optim.AdamW`.
  optimizer=sgd: Stochastic gradient descent with momentum, as `torch.optim.SGD`.
  optimizer=adadelta: Adadelta, as `torch.optim.Adadelta`.
  optimizer=custom: >-
    Any optimizer, as in `optimizer=custom optimizer._target_=torch.optim.RMSprop`. ZeRO, FSDP and tensor
    parallelism give it slices of parameters, so they refuse Muon and Adafactor. Of the three, only FSDP takes
    one that uses a whole parameter's norm, such as LAMB. One that needs a closure,
    such as LBFGS or SAM, gets one under `engine=ddp` or `data_parallel`.
  optimizer.name: The optimizer's label in reports.
  optimizer._target_: The optimizer's class, as `module.Name`. Its state must consist of tensors and plain values.
  optimizer.lr: >-
    The learning rate, which the scheduler scales. Most models bring their own. `model=timm` takes 1e-3 for
    ResNets, EfficientNets and their like, and 1e-4 for any other model, such as a transformer.
  optimizer.weight_decay: >-
    The weight decay, which AdamW decouples from the gradient and the others add as L2 regularisation. It
    applies to all parameters. To spare biases and norms, add `{max_ndim: 1, weight_decay: 0}` to `param_groups`.
  optimizer.momentum: The momentum, which is the decay of the running velocity.
  optimizer.nesterov: Uses Nesterov's momentum.
  optimizer.betas: The decay rates of Adam's running averages of the gradient and of its square.
  optimizer.eps: The epsilon that keeps the update's denominator above zero.
  optimizer.rho: The decay of Adadelta's running averages.
  param_groups: >-
    A list of parameter groups, for layer-wise learning rates or weight decay, as in
    `[{match: ["backbone.*"], lr_scale: 0.1}]`. An entry may also set any option of the optimizer. A parameter
    joins the first entry that takes it, and the others use `optimizer` as it is.
  param_groups[].match: >-
    The `fnmatch` patterns of the group's parameters, by the plain model's names. One that matches nothing is an
    error. Give this, `max_ndim` or both.
  param_groups[].max_ndim: The most axes that a parameter of the group may have, so 1 selects biases and norms.
  param_groups[].lr_scale=1: A factor on the group's rate.
  param_groups[].start_step=0: >-
    The number of steps that the group sits out, for gradual unfreezing. Until then it gets no update and has no
    part in the gradient norm. Use it in place of changing `requires_grad` during a run, which is an error.
  param_groups[].optimizer: An optimizer of the group's own, with a `_target_`, such as Muon for the matrices.
  phases: >-
    A list of up to 64 updates that take turns in each step, each for its own parameters, as in a GAN. The
    task's `step` gets the phase's name, and every trained parameter must be in a phase. No evaluation counts as
    the best unless you set `optimized_metric`. Phases run under `engine=ddp` or `fsdp`, without tensor
    parallelism.
  phases[].name: >-
    The name that the task's `step` gets, and under which the phase logs, as in `train/NAME/loss`. It has
    letters, digits and underscores.
  phases[].match: >-
    The patterns of the parameters that the phase trains. A parameter may be in several phases, each of which
    has its own optimizer state.
  phases[].repeat=1: The phase's updates in one step, which are all on the same batch.
  phases[].every=1: Runs the phase only in every so many steps, beginning with the first.
  phases[].optimizer: An optimizer with a `_target_`, in place of the run's.

Learning rate schedules:
  scheduler: >-
    Chooses the learning rate schedule, in place of the one that the model brings. It gives a factor on each
    parameter group's rate at every step.
  scheduler=cosine: Cosine annealing, from the full rate to zero over the steps after the warmup.
  scheduler=linear: Linear decay, from the full rate to zero over the steps after the warmup.
  scheduler=constant: Keeps the rate as it is.
  scheduler=step: Multiplies the rate by `scheduler.gamma` every `scheduler.step_size` epochs, as `StepLR` does.
  scheduler=multistep: Multiplies the rate by `scheduler.gamma` at each of `scheduler.milestones`.
  scheduler=onecycle: The rate of torch's `OneCycleLR`, with `optimizer.lr` as its peak.
  scheduler=wsd: Warmup, stable and decay, which keeps the full rate and then falls in a line to zero at the end.
  scheduler=plateau: >-
    The rate of torch's `ReduceLROnPlateau`, which looks at `optimized_metric` after each evaluation. It needs a
    validation split.
  scheduler=custom: Your own schedule, named by `scheduler._target_`. Add its arguments as in `+scheduler.T_0=500`.
  scheduler.name: The kind of schedule. Choose it with `scheduler=NAME`, which also brings that schedule's keys.
  scheduler._target_: >-
    One of torch's `LRScheduler` classes, or a function of `(step, total)` that gives the factor. It is stepped
    after each optimizer step, so its arguments count steps and not epochs. It gets `total_steps` if it asks for that.
  scheduler.warmup_steps: >-
    The steps of warmup, over which the rate first rises in a line. It works with every schedule.
  scheduler.warmup_fraction: >-
    The warmup as a part of the whole run. Under `scheduler=cosine`, set either this or `scheduler.warmup_steps`.
  scheduler.min_factor: The minimum rate after the warmup, as a part of `optimizer.lr`. It works with every schedule.
  scheduler.step_size: The epochs between two falls of the rate.
  scheduler.milestones: >-
    The epochs after which the rate falls. With null, it falls at half and at three quarters of the run.
  scheduler.gamma: The factor by which each fall multiplies the rate.
  scheduler.decay_fraction: The last part of the run, over which the rate falls to zero.
  scheduler.factor: The factor by which the rate is multiplied on a plateau.
  scheduler.patience: The evaluations without an improvement that are tolerated before the rate falls.

Sweeps:
  sweep.parallel: >-
    How many jobs of a sweep run at a time on this machine. With null, as many run as the GPUs allow, and one on
    a CPU. Each job gets its own GPUs and an equal share of the cores. Under `dist=slurm`, torchrun or a
    launcher plugin of Hydra's, and for objects that are passed from Python, it is not used.
  sweep.halving: >-
    Successive halving, a hyperparameter search that saves most of the steps by pruning poor configs. With
    `sweep.halving=3`, the best third goes on at each rung, down to `sweep.finalists`. The rungs lie at 1/9,
    1/6, 1/4, 1/3 and 1/2 of a run, and a sweep of under 18 configs begins at a later one. Configs are ranked by
    `optimized_metric` on a validation split, with the mean over their seeds and folds. The score is a forecast,
    taken after 3% more steps that hurry through the rest of the schedule. Those steps call no callbacks and are
    thrown away, so a survivor has the same bits as a run that was never paused.
  sweep.finalists: >-
    How many configs halving trains to the end. With null it is log₂ of the number of configs, rounded down,
    which is 2 of 4, 4 of 27 and 8 of 500. It needs `sweep.halving`. Raise it if you sweep dropout or
    augmentation, which pay off late. You may also raise it afterwards, since pruned runs keep their
    checkpoints.
  sweep.zip: >-
    Swept keys that advance together and are not crossed, as in `-m optimizer.lr=0.1,0.2
    trainer.batch_size=64,128 'sweep.zip=[optimizer.lr,trainer.batch_size]'`. They need the same number of
    values, and other swept keys are crossed with them. It does not combine with a search such as Optuna's.

Several GPUs and nodes:
  dist: Chooses how the ranks of distributed training are started. The experiment stays the same.
  dist=vanilla: Runs one process, or starts `dist.nproc` of them, or joins the ranks of a launcher such as torchrun or mpirun.
  dist=slurm: >-
    Runs on a SLURM cluster. From a login node it submits the job and follows it, in a batch script it starts the
    tasks, and under `srun` it joins them. The job saves and requeues itself at its time limit. Without SLURM, it
    says so and runs on this machine.
  dist=deepspeed: The same as `dist=vanilla`, with `engine=deepspeed` as the default. DeepSpeed's launcher implies it.
  dist.name: The way of launching. Choose it with `dist=NAME`, which also brings that option's keys.
  dist.nproc: >-
    The number of GPUs or processes on each node, for multi-GPU training, where anyrank starts the ranks. Under
    a launcher such as torchrun, leave it null.
  dist.nnodes: The number of nodes for multi-node training, under `dist=slurm` or when you start each node by hand.
  dist.node_rank: Which of the nodes that you start by hand this one is, counted from 0.
  dist.init_method: >-
    Where the ranks meet, as `tcp://HOST:PORT` of the first node. With null, the launcher says where, or
    `MASTER_ADDR` and `MASTER_PORT` do.
  dist.backend: The backend of `torch.distributed`. With null it is NCCL on CUDA, and gloo on the CPU.
  dist.timeout_s: >-
    The timeout in seconds for which ranks wait for another, at the start and in each collective. The run then
    fails, and shows where the rank that hangs is. Ranks that are all busy may take any time.
  dist.tensor_parallel: >-
    Tensor parallelism, as the number of ranks that share each layer of `tensor_plan`. It must divide the
    number of ranks. It works under `engine=ddp`, `pipeline`, and `deepspeed` at ZeRO stage 1 or 2.
  tensor_plan.column: >-
    The `nn.Linear` layers whose outputs tensor parallelism splits, as names or patterns such as `blocks.*.up`.
    Each must feed a row layer through elementwise operations alone. `model=net` and `mlp` bring their own plan.
  tensor_plan.row: >-
    The `nn.Linear` layers that take the split outputs of `tensor_plan.column`. The split model is checked
    against the whole one before training.
  dist.pipeline_parallel: >-
    Pipeline parallelism, as the number of stages. A value above 1 selects `engine=pipeline`, with twice as
    many micro-batches as stages by default.

SLURM:
  dist.time: The job's time limit, or wall time, in minutes or as `H:MM:SS` or `D-HH`.
  dist.partition: The partition, or queue, to submit to. With null it is the cluster's default.
  dist.account: The account that the job is charged to.
  dist.gpus: >-
    The GPUs to ask for on each node. With null it is one for each process, if the partition has any. For GPUs
    of one type, leave it null and add `+dist.sbatch.gres=gpu:a100:2`.
  dist.cpus: >-
    The CPUs to ask for with each process. With null it is `trainer.threads` or 4, and one more for each of
    `data.num_workers`, as far as the node has them.
  dist.memory: The memory to ask for on each node, such as `32G`.
  dist.setup: Lines of shell that the job runs first, such as `module load cuda`.
  dist.sbatch: >-
    Further options of `sbatch`, as in `'dist.sbatch={qos:high,constraint:a100}'`. The option `clusters` submits
    to another cluster. `gpus_per_task` becomes GPUs per node, since it would hide the other ranks' GPUs from
    NCCL.
  dist.wait: >-
    Follows the job's state and log, and exits with its status. Ctrl-C leaves the job running. With
    false, the command returns once the job is submitted, which a sweep with `sweep.halving` or `remote` does
    not allow.
  dist.dry_run: Prints the batch script, and submits nothing.
  dist.stop_margin_s: >-
    How many seconds before SLURM's time limit the run saves and requeues itself. With null it is a quarter of
    the limit, and at most 180. Raise it if a step and a checkpoint take longer.
  dist.max_requeues: How often a job under SLURM may requeue itself.

Engines for large models:
  engine: >-
    Chooses how the model is spread over the ranks. Every engine writes the same `model.safetensors`, and
    resumes any other's checkpoint.
  engine=auto: Takes `pipeline` if there are stages, `deepspeed` under `dist=deepspeed`, and otherwise `ddp`.
  engine=ddp: Distributed data parallel (DDP), with a whole copy of the model on each rank. It also serves a single process.
  engine=fsdp: >-
    Fully sharded data parallel (FSDP2), which shards the parameters, gradients and optimizer state to save
    memory. It gathers a layer only while that runs. It refuses torch 2.15 and later, which it has not been tested with.
  engine=deepspeed: DeepSpeed's ZeRO, under any launcher or none. `engine.zero_stage` says what is sharded.
  engine=pipeline: >-
    Pipeline parallelism over `dist.pipeline_parallel` stages of layers. One tensor must carry everything from
    stage to stage, and the model's own `forward` must not branch on tensor values. No weight may be shared
    between stages, and all samples must have one shape.
  engine=data_parallel: Uses torch's `nn.DataParallel`, in one process over all its GPUs.
  engine.name: The engine, which `engine=NAME` chooses.
  engine.find_unused_parameters: >-
    Lets DDP go on sending gradients during a backward pass that leaves some parameters out. It changes no
    result, since unused parameters are handled either way.
  engine.zero_stage: >-
    DeepSpeed's ZeRO stage. Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the
    parameters too. Stage 0 shards nothing.
  engine.offload: >-
    CPU offloading for DeepSpeed, which keeps the optimizer's state in the host's memory, and at stage 3 the
    parameters too. It needs a ZeRO stage above 0.
  engine.config_file: >-
    A DeepSpeed JSON file, such as the `ds_config.json` of Hugging Face's Trainer, in which `"auto"` means
    anyrank's value. Its stage, offloading and precision are adopted, unless the command line sets those. Its
    batch sizes, clipping, optimizer and scheduler must agree with anyrank's keys, and the error lists the
    overrides that make them agree. The rest goes to DeepSpeed, but NVMe is refused. So is a key that DeepSpeed
    ignores, unless it is a comment or only concerns reporting.
  engine.config: >-
    DeepSpeed's settings inline, as in `'+engine.config={zero_optimization:{overlap_comm:true}}'`. They win over
    those of `engine.config_file`.
  engine.schedule: The pipeline's schedule. A batch with fewer micro-batches than stages always runs as `gpipe`.
  engine.stages: >-
    The first layer of each pipeline stage after the first, as in `engine.stages=[fc1]`. Layers are the model's
    children, and the entries of its `Sequential`s and `ModuleList`s. With null, the stages are balanced by
    their parameters and arithmetic.

Loggers:
  logger: >-
    Chooses an experiment tracker, which gets each line of `metrics.jsonl` and the pictures of callbacks.
    `'logger=[tensorboard,wandb]'` chooses several.
  logger=tensorboard: Writes TensorBoard's event files to `tensorboard/` in the run's folder. It needs the extra `tensorboard`.
  logger=wandb: >-
    Logs to Weights & Biases (W&B), where a resumed run stays one run. Log in first, with `wandb login` or
    `WANDB_API_KEY`. Training never waits for it, and an outage is only a warning. It needs the extra `wandb`.
  logger=mlflow: >-
    Logs to an MLflow server or a local store, where a resumed run stays one run. Training never waits for it,
    and an outage is only a warning. It needs the extra `mlflow`.
  logger=custom: Your own logger, named by `logger._target_`. Add its arguments with a plus.
  logger._target_: >-
    A class with `log(step, metrics)`, and optionally `log_image(step, name, path)` and `close()`. It is built
    on rank 0, and gets `run_dir`, `start_step` and `config` if it asks for them. Training waits for it, and an
    exception in it fails the run.
  logger.wandb.project: The W&B project. With null it is `$WANDB_PROJECT`, or else `anyrank`.
  logger.wandb.entity: The W&B user or team. With null it is `$WANDB_ENTITY`, or else your default.
  logger.wandb.name: The run's name in W&B. With null it is `$WANDB_NAME`, or else the name of the run's folder.
  logger.wandb.group: A name under which W&B shows runs together. With null it is `$WANDB_RUN_GROUP`.
  logger.wandb.tags: A list of tags, such as `[baseline,small]`.
  logger.wandb.mode: >-
    Whether W&B is `online` or `offline`, which with null `$WANDB_MODE` decides. Use `offline` on nodes without a
    network, and later run `wandb sync RUN/wandb/offline-run-*`.
  logger.wandb.close_timeout_s: How many seconds the end of a run waits for its last lines to reach W&B.
  logger.mlflow.tracking_uri: >-
    The MLflow server or store, such as `http://localhost:5000` or `file:///data/mlruns`. With null it is
    `$MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working directory.
  logger.mlflow.experiment: The MLflow experiment. With null it is `$MLFLOW_EXPERIMENT_NAME`, or else `anyrank`.
  logger.mlflow.name: The run's name in MLflow. With null it is the name of the run's folder.
  logger.mlflow.tags: A mapping of tags, as in `'+logger.mlflow.tags={team:vision}'`.
  logger.mlflow.close_timeout_s: How many seconds the end of a run waits for its last lines to reach MLflow.

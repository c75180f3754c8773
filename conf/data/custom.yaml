name: custom  # the source
train:
  _target_: null  # a Dataset or a stream, of pairs (input, target) or dicts; add arguments as +data.train.split=train
weights: null  # for a mixture of +data.train.NAME._target_, each source's share; null: by their sizes
lanes: null  # independent readers of a stream; null: 1
val:
  _target_: null  # optional, likewise; several are +data.val.NAME._target_
test:
  _target_: null  # optional, likewise
collate:
  _target_: null  # a function or class that makes a micro-batch from a list of samples; null: torch's
num_classes: null  # null: from the dataset's classes or targets
num_workers: 0  # processes per rank that load samples

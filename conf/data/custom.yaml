name: custom  # the source
train:
  _target_: ???  # a map-style Dataset of pairs (input, target) or of dicts; add arguments as +data.train.split=train
val:
  _target_: null  # optional, likewise
test:
  _target_: null  # optional, likewise
collate:
  _target_: null  # a function or class that makes a micro-batch from a list of samples; null: torch's
num_classes: null  # null: from the dataset's classes or targets
num_workers: 0  # processes per rank that load samples

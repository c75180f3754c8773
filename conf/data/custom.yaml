name: custom  # the source
train:
  _target_: ???  # a map-style Dataset of (input, target); add arguments as +data.train.split=train
val:
  _target_: null  # optional, likewise
test:
  _target_: null  # optional, likewise
num_classes: null  # null: from the dataset's classes or targets
num_workers: 0  # processes per rank that load samples

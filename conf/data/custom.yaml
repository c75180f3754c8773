name: custom
train:
  _target_: null
weights: null
lanes: null
val:
  _target_: null
test:
  _target_: null
collate:
  _target_: null
num_classes: null
num_workers: 0

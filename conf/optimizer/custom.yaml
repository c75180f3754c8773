name: custom
_target_: ???
lr: 1.0e-3

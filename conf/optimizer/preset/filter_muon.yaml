# @package optimizer
name: filter_muon
_target_: anyrank.trainer.optim.muon.FilterMuon
lr: 0.24
momentum: 0.6

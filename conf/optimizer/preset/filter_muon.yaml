# @package optimizer
name: filter_muon  # names runs
_target_: anyrank.trainer.optim.muon.FilterMuon  # for convolutions that a BatchNorm follows
lr: 0.24  # the rate that the scheduler scales
momentum: 0.6  # decay of the velocity

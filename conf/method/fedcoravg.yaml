# @package _global_
# FedDual: the CORES loss on every image, with no sieve
defaults:
  - fedcores
  - _self_

method: fedcoravg
train:
  selector: none

by_preset:
  quick:
    train: &short {beta: 1.0}
  cpu:
    train: *short

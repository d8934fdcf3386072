# @package _global_
# FedDual: the CORES loss on every image, with no sieve
defaults:
  - fedcores
  - _self_

method: fedcoravg
train:
  selector: none

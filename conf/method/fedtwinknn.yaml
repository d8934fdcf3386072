# @package _global_
# FedDual: the shared and a personal model pick by neighbours for each other
defaults:
  - fedpknn
  - _self_

method: fedtwinknn
train:
  who: mutual

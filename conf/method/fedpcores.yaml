# @package _global_
# FedDual: a personal model's CORES sieve picks the images
defaults:
  - fedcores
  - _self_

method: fedpcores
train:
  who: personal

by_preset:
  quick:
    train: {rounds: 30}
  cpu:
    train: {rounds: 19}

# @package _global_
# FedDual: the shared model trains on the images that pass its own CORES sieve
defaults:
  - fedavg
  - _self_

method: fedcores
train:
  type: feddual
  selector: cores
  who: global
  features: own
  warmup: 0.02
  beta: 1.0
  ramp: 0.02
  neighbours: 10
  pull: 1.0

by_preset:
  quick:
    train: &short
      batch_size: 32
      lr: 0.01
      schedule: cosine
      warmup: 0.1
      beta: 1.5
      ramp: 0.1
      neighbours: 20
  cpu:
    train: *short

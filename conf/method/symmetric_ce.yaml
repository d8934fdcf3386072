# @package _global_
# FedAvg with symmetric cross-entropy, which limits the pull of a wrong label
defaults:
  - fedavg
  - _self_

method: symmetric_ce
train:
  type: symmetric_ce
  alpha: 0.1
  beta: 1.0
  log_zero: -9.210340371976184  # ln 0.0001

by_preset:
  quick:
    train: &short {lr: 0.01, schedule: cosine}
  cpu:
    train: *short

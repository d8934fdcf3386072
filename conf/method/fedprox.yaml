# @package _global_
# FedAvg with a pull towards the global model; made for unlike sites, not wrong labels
defaults:
  - fedavg
  - _self_

method: fedprox
train:
  type: fedprox
  mu: 0.01

by_preset:
  quick:
    train: &short {mu: 1.0}
  cpu:
    train: *short

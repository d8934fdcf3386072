# @package _global_
# An image and a changed copy must agree on a sharpened prediction; for few classes
defaults:
  - fedavg
  - _self_

method: fedlsr
train:
  type: fedlsr
  batch_size: 60
  lr: 0.15
  weight_decay: 1.0e-4
  form: code
  gamma: 0.4
  entropy_weight: 0.6
  ramp: 0.2

by_preset:
  quick:
    train: {<<: &short {batch_size: 32, lr: 0.07}, rounds: 30}
  cpu:
    train: {<<: *short, rounds: 19}

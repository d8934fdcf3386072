# @package _global_
# Two networks pick small-loss images for each other; is told the noise rate
defaults:
  - fedavg
  - _self_

method: coteaching
train:
  type: coteaching
  forget_rate: null
  ramp: 0.1

by_preset:
  quick:
    train: {<<: &short {batch_size: 32, lr: 0.02, schedule: cosine}, rounds: 30}
  cpu:
    train: {<<: *short, rounds: 19}

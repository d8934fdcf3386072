# @package _global_
# Finds the noisy sites, has the global model teach them, and weights them down
method: fednoro
phases: [warmup, train]

warmup:
  <<: &shared
    local_epochs: 5
    max_batches: null
    batch_size: 16
    optimizer: adam
    lr: 3.0e-4
    schedule: constant
    momentum: 0.9
    weight_decay: 5.0e-4
  type: fednoro_warmup
  rounds: 10

train:
  <<: *shared
  type: fednoro_train
  rounds: 90
  distillation: 0.8
  temperature: 0.8
  ramp: 0.43333333  # 39 of 90 rounds

by_preset:
  quick:
    warmup: {<<: &short {local_epochs: 1, batch_size: 64}, rounds: 6}
    train: {<<: *short, rounds: 46, schedule: cosine, ramp: 0.1}
  smoke:
    warmup: {<<: *short, rounds: 1}
    train: {<<: *short, rounds: 2}
  cpu:
    warmup: {<<: *short, rounds: 4}
    train: {<<: *short, rounds: 28, schedule: cosine, ramp: 0.1}

by_model:
  pretrained:
    warmup: {lr: 3.0e-5}
    train: {lr: 3.0e-5}

# @package _global_
# Features without labels, a linear probe on them, then fine-tuning taught by that probe
method: fedltf
phases: [pretrain, probe, finetune]

# The blocks hold the values of preset=paper; by_preset holds the others' differences.
pretrain:
  type: pretrain
  from: null
  rounds: 100
  local_epochs: 5
  max_batches: null
  batch_size: 128
  optimizer: sgd
  lr: 0.03
  schedule: cosine
  momentum: 0.9
  weight_decay: 5.0e-4
  hidden_width: 4096
  projection_width: 2048
  target_momentum: 0.99
  reset_target: false
  augment:
    min_crop_area: 0.08
    flip: 0.5
    jitter: 0.8
    jitter_strength: 0.8
    hue: 0.2
    greyscale: 0.2

probe:
  type: probe
  rounds: 20
  local_epochs: 5
  max_batches: null
  batch_size: 512
  optimizer: adam
  lr: 0.1
  schedule: constant
  momentum: 0.9
  weight_decay: 0.0
  standardise: false

finetune:
  type: finetune
  rounds: 50
  local_epochs: 5
  max_batches: null
  batch_size: 512
  optimizer: adam
  lr: 1.0e-3
  schedule: constant
  momentum: 0.9
  weight_decay: 0.0
  alpha: 1.0
  beta: 1.0
  temperature: 2.0
  rectify: true
  relabel_above: null

by_preset:
  quick:
    pretrain: &short_pretrain
      rounds: 12
      local_epochs: 1
      batch_size: 32
      optimizer: adam
      lr: 3.0e-3
      weight_decay: 0.0
      hidden_width: 512
      projection_width: 128
      target_momentum: 0.9
      augment: {min_crop_area: 0.7, jitter_strength: 0.6}
    probe: &short_probe
      batch_size: 64
      optimizer: sgd
      lr: 0.01
      schedule: cosine
    finetune: &short_finetune
      rounds: 8
      local_epochs: 2
      batch_size: 32
      schedule: cosine
  smoke:
    pretrain: {<<: *short_pretrain, rounds: 2, max_batches: 2}
    probe: {<<: *short_probe, rounds: 2}
    finetune: {<<: *short_finetune, rounds: 2, max_batches: 2}
  cpu:
    pretrain: {<<: *short_pretrain, rounds: 8, batch_size: 64}
    probe: {<<: *short_probe, batch_size: 128, lr: 0.03}
    finetune: {<<: *short_finetune, rounds: 12, local_epochs: 1, batch_size: 64}

# Applied after by_preset. Rates made for random weights would wipe out pretrained ones.
by_model:
  pretrained:
    pretrain: {optimizer: adam, lr: 3.0e-5, weight_decay: 0.0}
    probe: {standardise: true, optimizer: sgd, lr: 0.01, weight_decay: 0.02, schedule: cosine, batch_size: 64}
    finetune: {lr: 3.0e-5}

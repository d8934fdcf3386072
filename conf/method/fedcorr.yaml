# @package _global_
# Finds the noisy sites, corrects their labels, then trains on all
method: fedcorr
phases: [preprocess, finetune, train]

preprocess:
  <<: &shared
    local_epochs: 5
    max_batches: null
    batch_size: 10
    optimizer: sgd
    lr: 0.03
    schedule: constant
    momentum: 0.5
    weight_decay: 0.0
    mixup: 1.0
  type: fedcorr_preprocess
  rounds: 5  # Passes; in each, the sites train one after another.
  proximal: 5.0
  relabel_share: 0.5
  relabel_above: 0.5

finetune:
  <<: *shared
  type: fedcorr_finetune
  rounds: 48
  clean_up_to: 0.1
  relabel_above: 0.5

train:
  <<: *shared
  type: fedcorr_train
  rounds: 47

by_preset:
  quick:
    preprocess: {<<: &short {local_epochs: 1, batch_size: 32, lr: 0.005}, rounds: 5}
    finetune: {<<: *short, rounds: 30}
    train: {<<: *short, rounds: 30}
  smoke:
    preprocess: {<<: *short, rounds: 2, max_batches: 8}
    finetune: {<<: *short, rounds: 2, max_batches: 8}
    train: {<<: *short, rounds: 2, max_batches: 8}
  cpu:
    preprocess: {<<: *short, rounds: 3}
    finetune: {<<: *short, rounds: 19}
    train: {<<: *short, rounds: 19}

by_model:
  pretrained:
    preprocess: {lr: 1.0e-3}
    finetune: {lr: 1.0e-3}
    train: {lr: 1.0e-3}

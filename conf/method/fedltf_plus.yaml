# @package _global_
# Ours: a probe that learns each site's noise, and fine-tuning corrected for that
defaults:
  - fedltf
  - _self_

method: fedltf_plus
usual_model: {smoke: wavelet_cnn, quick: wavelet_cnn, cpu: wavelet_cnn}
federation:
  min_images: 5

probe:
  type: ridge
  ridge: null
  learn_noise: true
  weigh_sites: true
  balance: auto

finetune:
  type: corrected
  alpha: 0.5
  beta: 0.5
  dropout: 0.3
  freeze_batch_norm: false
  augment: {min_crop_area: 1.0, flip: 0.0, jitter: 0.0, jitter_strength: 0.4, hue: 0.1, greyscale: 0.0}
  mixup: 0.0
  layer_decay: 1.0
  blocks: null
  refresh: false

by_preset:
  paper:  # Stage 1 stays FedLTF's, so that the two methods can share it.
    finetune:
      rounds: 60
      local_epochs: 2
      batch_size: 128
      lr: 2.0e-3
      schedule: cosine
      augment: {min_crop_area: 0.6, flip: 0.5}
      refresh: true
  # On wavelet_cnn, crops, flips and a refreshed posterior gained nothing.
  quick:
    finetune: {rounds: 8, local_epochs: 1, batch_size: 64}
  cpu:
    finetune: {rounds: 8}

# These two have good features from the start, so stage 1 has little to add.
by_model:
  wavelet_cnn:
    pretrain: {rounds: 0}
    finetune: {freeze_batch_norm: true}
  pretrained:
    pretrain: {rounds: 0}
    finetune: {freeze_batch_norm: true}

# A rate that suits one backbone can wreck another, so the others keep a cautious one.
# On this one, 6 blocks or a rate of 0.0015 lost 9 points in their first round.
by_backbone:
  timm/resnet18.a1_in1k:
    finetune:
      rounds: 5
      local_epochs: 1
      batch_size: 16
      lr: 1.0e-3
      schedule: cosine
      dropout: 0.0
      blocks: 4
      refresh: true

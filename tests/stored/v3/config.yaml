format_version: 3
preset: smoke
method: fedltf_plus
seed: 0
device: cpu
precision: auto
runtime: inprocess
output_dir: /runs/fedltf-run
data:
  type: folder
  path: /data/fedltf-images
  test: null
  reviews: null
  columns:
    path: null
    label: null
    site: null
    group: null
    split: null
    annotator: null
    true_label: null
  encoding: null
  classes: null
  unlabelled: null
  image_size: null
  channels: null
  fit: stretch
  white_level: null
  window: null
  float_range: null
  holdout: 0.0
  near_duplicates: true
  look_alikes: true
  reader_version: 2
  train_images: null
  test_images: null
partition:
  type: iid
  sites: 1
noise:
  type: none
model:
  type: wavelet_cnn
  from: null
ssl:
  type: byol
aggregator:
  type: mean
federation:
  fraction: 1.0
  min_sites: null
  min_images: 1
  half_precision: false
  round_timeout: null
  join_timeout: 600.0
  prepare_timeout: 21600.0
  patience: null
privacy:
  secure_aggregation: false
  epsilon: null
  delta: 1.0e-05
execution:
  graphs: false
  lanes: 1
ray:
  address: null
  workers: null
  cpus: null
  gpus: null
config_dir: null
report:
  draw: false
  tsne_images: 100
tensorboard: false
keep_better_phase: false
overrides:
- preset=smoke
- device=cpu
- report.draw=false
- method=fedltf_plus
- finetune.rounds=0
- data=folder
- data.path=/data/fedltf-images
- partition.sites=1
- federation.min_images=1
- output_dir=/runs/fedltf-run
phases:
- pretrain
- probe
- finetune
pretrain:
  type: pretrain
  rounds: 0
  local_epochs: 1
  max_batches: 2
  batch_size: 32
  optimizer: adam
  lr: 0.003
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.0
  hidden_width: 512
  projection_width: 128
  target_momentum: 0.9
  reset_target: false
  augment:
    min_crop_area: 0.7
    flip: 0.5
    jitter: 0.8
    jitter_strength: 0.6
    hue: 0.2
    greyscale: 0.2
  from: null
probe:
  type: ridge
  ridge: null
  learn_noise: true
  weigh_sites: true
  balance: auto
finetune:
  type: corrected
  rounds: 0
  local_epochs: 2
  max_batches: 2
  batch_size: 32
  optimizer: adam
  lr: 0.001
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.0
  augment:
    min_crop_area: 1.0
    flip: 0.0
    jitter: 0.0
    jitter_strength: 0.4
    hue: 0.1
    greyscale: 0.0
  mixup: 0.0
  alpha: 0.5
  beta: 0.5
  dropout: 0.3
  freeze_batch_norm: true
  layer_decay: 1.0
  blocks: null
  refresh: false

format_version: 2
preset: smoke
method: fedltf_plus
seed: 0
device: auto
precision: fp32
runtime: inprocess
output_dir: /runs/run
data:
  type: sample
  image_size: 32
  interpolation: bicubic
  train_images: null
  test_images: null
partition:
  type: iid
  sites: 4
noise:
  type: none
model:
  type: pretrained
  name: /runs/tiny-vit
  input_size: 40
  interpolation: bicubic
ssl:
  type: byol
aggregator:
  type: mean
federation:
  fraction: 1.0
  min_sites: null
  min_images: 5
  half_precision: false
  round_timeout: null
  join_timeout: 600.0
  prepare_timeout: 21600.0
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
- method=fedltf_plus
- preset=smoke
- noise=none
- finetune.rounds=0
- model=pretrained
- model.name=/runs/tiny-vit
- data.image_size=32
- model.input_size=40
- precision=fp32
- report.draw=false
- output_dir=/runs/run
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
  lr: 3.0e-05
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
finetune:
  type: corrected
  rounds: 0
  local_epochs: 2
  max_batches: 2
  batch_size: 32
  optimizer: adam
  lr: 3.0e-05
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.0
  alpha: 0.5
  beta: 0.5
  dropout: 0.3
  freeze_batch_norm: true

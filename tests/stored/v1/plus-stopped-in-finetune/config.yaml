format_version: 1
preset: smoke
method: fedltf_plus
seed: 0
device: cpu
precision: fp32
runtime: inprocess
output_dir: /runs/plus-stopped-in-finetune
data:
  type: sample
  image_size: 8
  train_images: 120
  test_images: 20
partition:
  type: iid
  sites: 2
noise:
  type: per_site
  rate: 0.5
  least: 0.5
  most: 1.0
  exact: true
model:
  type: wavelet_cnn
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
overrides:
- preset=smoke
- device=cpu
- precision=fp32
- report.draw=false
- method=fedltf_plus
- data.image_size=8
- data.train_images=120
- data.test_images=20
- partition.sites=2
- federation.min_images=1
- noise=per_site
- noise.rate=0.5
- noise.exact=true
- output_dir=/runs/plus-stopped-in-finetune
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
finetune:
  type: corrected
  rounds: 2
  local_epochs: 2
  max_batches: 2
  batch_size: 32
  optimizer: adam
  lr: 0.001
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.0
  alpha: 0.5
  beta: 0.5
  dropout: 0.3
  freeze_batch_norm: true

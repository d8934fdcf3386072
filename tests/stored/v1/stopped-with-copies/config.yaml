format_version: 1
preset: smoke
method: fedavg
seed: 0
device: cpu
precision: auto
runtime: inprocess
output_dir: /runs/stopped-with-copies
data:
  type: folder
  path: /data/images
  test: null
  classes: null
  image_size: null
  channels: null
  fit: stretch
  white_level: null
  holdout: 0.25
  train_images: null
  test_images: null
partition:
  type: iid
  sites: 1
noise:
  type: none
model:
  type: lenet5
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
- report.draw=false
- method=fedavg
- model=lenet5
- data=folder
- data.path=/data/images
- partition.sites=1
- data.holdout=0.25
- output_dir=/runs/stopped-with-copies
phases:
- train
train:
  type: supervised
  rounds: 2
  local_epochs: 1
  max_batches: null
  batch_size: 64
  optimizer: sgd
  lr: 0.01
  schedule: constant
  momentum: 0.9
  weight_decay: 0.0005

format_version: 1
preset: smoke
method: fedavg
seed: 0
device: cpu
precision: auto
runtime: inprocess
output_dir: /runs/stopped
data:
  type: sample
  image_size: null
  train_images: 20
  test_images: 20
partition:
  type: iid
  sites: 2
noise:
  type: symmetric
  rate: 0.5
model:
  type: lenet5
ssl:
  type: byol
aggregator:
  type: mean
federation:
  fraction: 1.0
  min_sites: null
  round_timeout: null
  join_timeout: 600.0
  prepare_timeout: 21600.0
ray:
  address: null
  workers: null
  cpus: null
  gpus: null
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

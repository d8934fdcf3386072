# A preset comes last, so that it can choose the data and the model.
defaults:
  - _self_
  - method: fedltf
  - ssl: byol
  - aggregator: mean
  - model: small_cnn
  - partition: iid
  - noise: symmetric
  - data: sample
  - preset: quick

seed: 0
device: auto
precision: auto
runtime: inprocess
output_dir: null
config_dir: null

federation:
  fraction: 1.0
  min_sites: null
  round_timeout: null
  join_timeout: 600
  prepare_timeout: 21600

ray:
  address: null
  workers: null
  cpus: null
  gpus: null

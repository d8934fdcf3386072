# @package _global_
# Your images, with their labels in the table data.labels
defaults:
  - override /noise: none

data:
  type: table
  path: null
  labels: null
  test: null
  fit: stretch
  image_size: null
  channels: null
  white_level: null
  window: null
  float_range: null
  columns: {path: null, label: null, site: null, group: null, split: null, verdict: null, annotator: null, true_label: null}
  encoding: null
  classes: null
  findings: auto
  ordered: false
  unlabelled: null
  blank_label: null
  separator: null
  absent: null
  splits: null
  accepted: null
  exclude: null
  label_pattern: null
  group_pattern: auto
  holdout: 0.1
  near_duplicates: true
  look_alikes: true
  reviews: null
  train_images: null
  test_images: null

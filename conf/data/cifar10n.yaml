# @package _global_
# CIFAR-10 with the labels that people gave it; data.label_set picks which
defaults:
  - override /noise: none

data:
  type: cifar10n
  path: null
  labels: null
  label_set: worst
  image_size: null
  reviews: null
  train_images: null
  test_images: null

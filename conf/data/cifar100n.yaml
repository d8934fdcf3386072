# @package _global_
# CIFAR-100 with the labels that people gave it
defaults:
  - override /noise: none

data:
  type: cifar100n
  path: null
  labels: null
  label_set: noisy
  image_size: null
  reviews: null
  train_images: null
  test_images: null

# @package _global_
# Clothing1M: 32,000 shop photographs, labelled from the text around them
defaults:
  - override /noise: none
  - override /partition: dirichlet

data:
  type: clothing1m
  path: null
  fit: crop
  image_size: 256
  channels: 3
  reviews: null
  train_images: null
  test_images: null

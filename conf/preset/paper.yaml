# @package _global_
# The settings of Zhan et al. (2024); needs a GPU
defaults:
  - override /model: resnet18
  - override /data: cifar10

preset: paper
partition:
  sites: 20

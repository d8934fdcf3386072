# @package _global_
# A full data set at 20 sites; about 20 minutes on 2 cores
defaults:
  - override /data: fashion_mnist

preset: cpu
partition:
  sites: 20

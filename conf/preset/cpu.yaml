# @package _global_
# A full data set at 20 sites; under half an hour on 2 cores
defaults:
  - override /data: fashion_mnist

preset: cpu
partition:
  sites: 20

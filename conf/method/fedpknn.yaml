# @package _global_
# FedDual: neighbours in a personal model's features pick the images
defaults:
  - fedknn
  - _self_

method: fedpknn
train:
  who: personal

by_preset:
  quick:
    train: {rounds: 26}
  cpu:
    train: {rounds: 16}

# @package _global_
# FedDual: the shared model trains on the images whose neighbours agree
defaults:
  - fedcores
  - _self_

method: fedknn
train:
  selector: knn

by_preset:
  quick:
    train: {rounds: 46}
  cpu:
    train: {rounds: 29}

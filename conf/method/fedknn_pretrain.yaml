# @package _global_
# FedDual: neighbours in the frozen stage-1 encoder's features pick the images
defaults:
  - fedltf
  - fedknn
  - _self_

method: fedknn_pretrain
phases: [pretrain, train]
train:
  features: pretrained

# @package _global_
# FedDual: as fedtwinknn, but the frozen stage-1 encoder picks for the shared model
defaults:
  - fedltf
  - fedtwinknn
  - _self_

method: fedtwinknn_pretrain
phases: [pretrain, train]
train:
  features: pretrained

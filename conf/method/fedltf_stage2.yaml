# @package _global_
# FedLTF stopped after the linear probe
defaults:
  - fedltf
  - _self_

method: fedltf_stage2
phases: [pretrain, probe]

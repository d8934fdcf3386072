# @package _global_
# FedLTF with plain cross-entropy in place of the rectified one
defaults:
  - fedltf
  - _self_

method: fedltf_no_vr
finetune:
  rectify: false

# @package _global_
# FedLTF without distillation in stage 3
defaults:
  - fedltf
  - _self_

method: fedltf_no_kd
finetune:
  beta: 0.0

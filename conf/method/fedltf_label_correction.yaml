# @package _global_
# FedLTF with labels replaced by the teacher's confident predictions
defaults:
  - fedltf
  - _self_

method: fedltf_label_correction
finetune:
  relabel_above: 0.5

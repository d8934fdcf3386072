# @package _global_
# Stage 1, then plain fine-tuning with a fresh last layer and no teacher
defaults:
  - fedltf
  - _self_

method: finetune_ce
phases: [pretrain, finetune]
finetune:
  rectify: false
  beta: 0.0

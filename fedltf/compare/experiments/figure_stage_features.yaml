# FedLTF's t-SNE of features: stage 1, fine-tuned on clean and on noisy labels, and FedLTF
panels: [features]
grid:
  - - data: cifar10
  - - {method: fedltf_stage2, noise: symmetric, noise.rate: 0.7}
    - {method: finetune_ce, noise: none}
    - {method: [finetune_ce, fedltf], noise: symmetric, noise.rate: 0.7}

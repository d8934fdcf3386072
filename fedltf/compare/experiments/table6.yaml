# FedLTF's Table 6: ablations on CIFAR-10
source: zhan2024_table6
grid:
  - - {data: cifar10, method: [fedltf_stage2, finetune_ce, fedltf_no_kd, fedltf_no_vr, fedltf]}
  - - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}
    - {noise: asymmetric, noise.rate: [0.2, 0.3, 0.4]}

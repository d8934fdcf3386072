# FedLTF's Table 7: five stage-1 objectives on CIFAR-10
source: zhan2024_table7
grid:
  - - {data: cifar10, noise: symmetric, noise.rate: 0.5}
  - - {ssl: [simclr, simsiam, moco_v1, moco_v2, byol], method: [fedltf_stage2, fedltf]}

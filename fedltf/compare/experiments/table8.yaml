# FedLTF's Table 8: label correction on CIFAR-10
source: zhan2024_table8
grid:
  - - {data: cifar10, method: [fedltf, fedltf_label_correction]}
  - - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}

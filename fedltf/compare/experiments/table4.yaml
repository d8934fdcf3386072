# FedLTF's Table 4: CIFAR-10 under Dirichlet 0.5
source: zhan2024_table4
grid:
  - - {data: cifar10, partition: dirichlet}
  - - method: [fedavg, symmetric_ce, coteaching, fedlsr, fedcorr, fedltf_stage2, fedltf]
  - - {noise: symmetric, noise.rate: 0.7}
    - {noise: asymmetric, noise.rate: 0.4}

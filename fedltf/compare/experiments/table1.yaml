# FedLTF's Table 1: eight methods on MNIST and Fashion-MNIST
source: zhan2024_table1
grid:
  - - data: [mnist, fashion_mnist]
  - - method: [fedavg, symmetric_ce, coteaching, fedlsr, fedcorr, fednoro, fedltf_stage2, fedltf]
  - - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}
    - {noise: asymmetric, noise.rate: [0.2, 0.3, 0.4]}

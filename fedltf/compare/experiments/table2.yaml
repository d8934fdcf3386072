# FedLTF's Table 2: eight methods on CIFAR-10 and CIFAR-100
source: zhan2024_table2
grid:
  - - data: [cifar10, cifar100]
  - - method: [fedavg, symmetric_ce, coteaching, fedlsr, fedcorr, fednoro, fedltf_stage2, fedltf]
  - - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}
    - {noise: asymmetric, noise.rate: [0.2, 0.3, 0.4]}
without:
  - {data: cifar100, method: fedlsr}

# FedDual's Table 4: ten methods on CIFAR-100
grid:
  - - data: cifar100
  - - partition: [iid, classes]
  - - method:
        [fedavg, fedcoravg, fedprox, fedpcores, fedpknn, fedcores, fedknn, fedtwincores, fedtwinknn,
         fedtwinknn_pretrain]
  - - noise: none
    - {noise: [andc, dcan], noise.kind: symmetric, noise.rate: [0.2, 0.5]}
    - {noise: [andc, dcan], noise.kind: pairflip, noise.rate: [0.2, 0.4]}
at_paper:
  cifar100:
    model: resnet34
    partition.sites: 50
    train.rounds: 450
    train.warmup: 0.00444  # 2 rounds
    train.ramp: 0.00446  # 10 local epochs

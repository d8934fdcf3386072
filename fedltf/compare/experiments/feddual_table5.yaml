# FedDual's Table 5: ten methods on MNIST
grid:
  - - data: mnist
  - - partition: [iid, classes]
  - - method:
        [fedavg, fedcoravg, fedprox, fedpcores, fedpknn, fedcores, fedknn, fedtwincores, fedtwinknn,
         fedknn_pretrain]
  - - noise: none
    - {noise: [andc, dcan], noise.kind: symmetric, noise.rate: [0.2, 0.5]}
    - {noise: [andc, dcan], noise.kind: pairflip, noise.rate: [0.2, 0.4]}
at_paper:
  mnist:
    model: lenet5
    partition.sites: 100
    train.rounds: 300
    train.warmup: 0.03333  # 10 rounds
    train.beta: 0.1
    train.ramp: 0.03448  # 50 local epochs
    train.neighbours: 5

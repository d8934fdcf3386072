# FedDual's loss and accuracy at 80% noise: central, IID, and 2 classes per site
panels: [losses, accuracy]
grid:
  - - {data: cifar10, method: fedavg, noise: dcan, noise.rate: 0.8}
  - - {partition: iid, partition.sites: 1}
    - partition: iid
    - {partition: classes, partition.classes_per_site: 2}
at_paper:
  cifar10: {partition.sites: 100, train.rounds: 450}

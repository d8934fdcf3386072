# FedDual's heat maps of sites by class
panels: [sites]
grid:
  - - {data: cifar10, method: fedavg, noise: dcan, noise.rate: 0.5, train.rounds: 0}
  - - partition: iid
    - {partition: classes, partition.classes_per_site: 5}
at_paper:
  cifar10: {partition.sites: 100}

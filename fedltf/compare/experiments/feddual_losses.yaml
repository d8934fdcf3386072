# FedDual's loss on right and wrong labels, from 10 classes per site down to 2
panels: [losses]
grid:
  - - {data: cifar10, method: fedavg, noise: dcan, noise.rate: 0.5, partition: classes}
  - - partition.classes_per_site: [10, 8, 6, 4, 2]
at_paper:
  cifar10: {partition.sites: 100, train.rounds: 450}

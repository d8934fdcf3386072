# FedLTF's t-SNE of FedAvg's features as the noise rises
panels: [features]
grid:
  - - {data: cifar10, method: fedavg}
  - - noise: none
    - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}

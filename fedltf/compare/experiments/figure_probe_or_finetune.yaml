# FedLTF's plot of linear probing against fine-tuning, by noise rate
grid:
  - - {data: cifar10, method: [fedltf_stage2, finetune_ce]}
  - - {noise: symmetric, noise.rate: [0.3, 0.4, 0.5, 0.6, 0.7]}

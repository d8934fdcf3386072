# FedLTF's Table 3: the stage-1 encoder under three protocols
source: zhan2024_table3
grid:
  - - {data: cifar10, method: fedltf_stage2, noise: none}
  - - {partition: [iid, dirichlet], protocol: [linear, semi, finetune]}

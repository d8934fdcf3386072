# FedLTF's Table 5: Clothing1M; needs data.path
source: zhan2024_table5
grid:
  - - {data: clothing1m, partition: dirichlet}
  - - method: [fedavg, symmetric_ce, coteaching, fedlsr, fedcorr, fednoro, fedltf]
at_paper:
  clothing1m: {model: pretrained, model.name: timm/resnet50.a1_in1k}
by_data:
  clothing1m: {train.forget_rate: 0.4}  # Co-teaching needs one; the paper does not give its own.

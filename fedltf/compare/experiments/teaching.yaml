# FedLTF's ablation at a size for a CPU, with a pretrained ResNet-18 in place of stage 1
panels: [accuracy]
grid:
  - - data: cifar10
      data.train_images: 4000
      data.test_images: 2000
      partition.sites: 20
      noise: symmetric
      noise.rate: 0.5
      model: pretrained
      model.name: timm/resnet18.a1_in1k
      model.input_size: 32
      pretrain.rounds: 0
      probe.rounds: 20
      finetune.rounds: 6
      finetune.local_epochs: 4
      finetune.batch_size: 50
      report.tsne_images: 0
  - - method: [fedltf_stage2, finetune_ce, fedltf_no_kd, fedltf_no_vr, fedltf]

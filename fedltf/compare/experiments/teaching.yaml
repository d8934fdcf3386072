# FedLTF's ablation at a size for a CPU, with a pretrained ResNet-18 in place of stage 1
panels: [accuracy, losses]
grid:
  - - data: cifar10
      data.train_images: 3000
      data.test_images: 2000
      partition.sites: 20
      noise: symmetric
      noise.rate: 0.5
      model: pretrained
      model.name: timm/resnet18.a1_in1k
      model.input_size: 32
      pretrain.rounds: 0
      finetune.rounds: 8
      finetune.local_epochs: 4
      finetune.batch_size: 50
      report.tsne_images: 0
  # Each learning rate was chosen on held-out training images.
  - - method: fedltf_stage2
    - {method: finetune_ce, finetune.lr: 1.0e-3}
    - {method: [fedltf_no_kd, fedltf_no_vr, fedltf], finetune.lr: 1.0e-4}

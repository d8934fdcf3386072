# ResNet-50
type: resnet50

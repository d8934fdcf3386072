# ResNet-34
type: resnet34

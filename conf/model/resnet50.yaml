# ResNet-50
type: resnet50
from: null

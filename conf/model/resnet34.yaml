# ResNet-34
type: resnet34
from: null

# ResNet-18, the paper's network
type: resnet18
from: null

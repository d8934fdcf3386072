# LeNet-5; the smallest
type: lenet5
from: null

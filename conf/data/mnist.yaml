# MNIST: 60,000 handwritten digits
type: mnist
path: null
train_images: null
test_images: null

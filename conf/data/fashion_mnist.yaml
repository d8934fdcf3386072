# Fashion-MNIST: 60,000 clothes in 10 classes
type: fashion_mnist
path: null
train_images: null
test_images: null

# Fashion-MNIST: 60,000 clothes in 10 classes
type: fashion_mnist
path: null
image_size: null
reviews: null
train_images: null
test_images: null

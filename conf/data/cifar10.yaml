# CIFAR-10: 50,000 colour photographs in 10 classes
type: cifar10
path: null
image_size: null
reviews: null
train_images: null
test_images: null

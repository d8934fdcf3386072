# CIFAR-100: 50,000 colour photographs in 100 classes
type: cifar100
path: null
image_size: null
reviews: null
train_images: null
test_images: null

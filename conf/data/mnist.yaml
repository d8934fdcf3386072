# MNIST: 60,000 handwritten digits
type: mnist
path: null
image_size: null
reviews: null
train_images: null
test_images: null

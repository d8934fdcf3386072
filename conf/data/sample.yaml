# 6,000 training and 2,000 test images of Fashion-MNIST; bundled, works offline
type: sample
image_size: null
reviews: null
train_images: null
test_images: null

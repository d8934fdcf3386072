# Add noise, then partition the images by their noisy labels
type: andc
rate: 0.4
kind: symmetric

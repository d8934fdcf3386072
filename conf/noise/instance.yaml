# About noise.rate of the labels become a class that depends on the image
type: instance
rate: 0.4

# A share noise.rate of each site's labels becomes any other class
type: symmetric
rate: 0.5

# A share noise.rate of each site's labels becomes the next class
type: pairflip
rate: 0.4

# A share noise.rate of the labels of some classes becomes a look-alike class
type: asymmetric
rate: 0.4
blocks: false
map: null

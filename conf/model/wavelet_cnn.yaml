# Fixed wavelet features and two learnt layers; good before any training, and the fastest on a CPU
type: wavelet_cnn
from: null

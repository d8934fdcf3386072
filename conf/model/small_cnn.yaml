# Four convolutions; trains in minutes on a CPU
type: small_cnn
from: null

# The mean's change as a gradient for Adam on the server (FedAdam)
type: adam
lr: 0.01
momentum: 0.9
phases: null

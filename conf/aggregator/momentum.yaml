# The mean, with momentum on the server (FedAvgM)
type: momentum
lr: 1.0
momentum: 0.5
phases: null

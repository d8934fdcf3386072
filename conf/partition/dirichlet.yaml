# Sites differ in their mix of classes; more so as partition.alpha falls
type: dirichlet
alpha: 0.5

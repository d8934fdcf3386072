# Sites differ in size but not in their mix of classes
type: quantity
alpha: 1.0

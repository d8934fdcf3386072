# Each view of an image predicts a slowly moving network's features of another view
type: byol

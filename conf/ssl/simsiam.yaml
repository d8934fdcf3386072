# Each view of an image predicts the same network's features of another view
type: simsiam

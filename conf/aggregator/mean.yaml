# The sites' weights averaged by their numbers of images
type: mean

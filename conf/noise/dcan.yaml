# Partition the images, then add noise among each site's own classes
type: dcan
rate: 0.4
kind: symmetric

# @package _global_
# A round or two per phase; shows that a set-up works, and little else
preset: smoke
partition:
  sites: 4
report:
  tsne_images: 100

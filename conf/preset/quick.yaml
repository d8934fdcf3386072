# @package _global_
# The bundled sample at 10 sites; a few minutes on 2 cores
preset: quick
partition:
  sites: 10
report:
  tsne_images: 1000

# @package _global_
# The bundled sample at 10 sites; about 3 minutes on 2 cores
preset: quick
partition:
  sites: 10

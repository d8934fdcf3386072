# @package _global_
# FedDual: the shared and a personal model sieve for each other
defaults:
  - fedpcores
  - _self_

method: fedtwincores
train:
  who: mutual

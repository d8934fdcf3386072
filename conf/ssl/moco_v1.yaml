# Each view picks its partner from a queue of earlier ones; a linear head
type: moco_v1
temperature: 0.07
queue: 4096
key_width: 128

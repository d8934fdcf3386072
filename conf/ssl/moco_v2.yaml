# MoCo with a hidden layer in its head
type: moco_v2
temperature: 0.2
queue: 4096
key_width: 128
hidden_width: 512

# A backbone trained elsewhere; model.name is a timm or Hugging Face name, or a folder
type: pretrained
name: timm/resnet18.a1_in1k
input_size: null
interpolation: auto
from: null

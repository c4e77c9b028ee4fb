"""The architectures, one family to a file, by their `model_type`."""

from ranvier.pretrained.architectures import bert, resnet, vit
from ranvier.pretrained.network import Architecture

BY_MODEL_TYPE: dict[str, Architecture] = {
    "bert": bert.BERT,
    "resnet": resnet.RESNET,
    "vit": vit.VIT,
}

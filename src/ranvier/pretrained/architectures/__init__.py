"""The architectures, one family to a file, by their `model_type`."""

from ranvier.pretrained.architectures import bert, gpt2, llama, resnet, vit
from ranvier.pretrained.network import Architecture

BY_MODEL_TYPE: dict[str, Architecture] = {
    "bert": bert.BERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "resnet": resnet.RESNET,
    "vit": vit.VIT,
}

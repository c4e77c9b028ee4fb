"""The architectures, one family to a file, by their `model_type`."""

from ranvier.pretrained.architectures import bert, distilbert, gpt2, llama, resnet, vit
from ranvier.pretrained.network import Architecture

BY_MODEL_TYPE: dict[str, Architecture] = {
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "resnet": resnet.RESNET,
    "roberta": bert.ROBERTA,
    "vit": vit.VIT,
    "xlm-roberta": bert.XLM_ROBERTA,
}

"""The Vision Transformer."""

from ranvier import nn
from ranvier.core import dtypes
from ranvier.core.spec import Spec
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import (
    Architecture,
    Network,
    Stored,
    Task,
    Vision,
    convolution,
    labels_of,
    linear,
)

_NAMES: dict[str, Stored | str] = {
    "patches": convolution("vit.embeddings.patch_embeddings.projection"),
    "class_token/token": Stored("vit.embeddings.cls_token", leading=2),
    "positions/kernel": Stored("vit.embeddings.position_embeddings", leading=1),
    "blocks/{}/attention_norm": "vit.encoder.layer.{}.layernorm_before",
    "blocks/{}/attention/query": linear("vit.encoder.layer.{}.attention.attention.query"),
    "blocks/{}/attention/key": linear("vit.encoder.layer.{}.attention.attention.key"),
    "blocks/{}/attention/value": linear("vit.encoder.layer.{}.attention.attention.value"),
    "blocks/{}/attention/output": linear("vit.encoder.layer.{}.attention.output.dense"),
    "blocks/{}/feed_norm": "vit.encoder.layer.{}.layernorm_after",
    "blocks/{}/feed/up": linear("vit.encoder.layer.{}.intermediate.dense"),
    "blocks/{}/feed/down": linear("vit.encoder.layer.{}.output.dense"),
    "norm": "vit.layernorm",
    "head/output": linear("classifier"),
}


def _build(config: Config, task: Task) -> Network:
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    image, patch = config.sides("image_size", 224), config.sides("patch_size", 16)
    shape = (*image, config.size("num_channels", 3))
    patches = (image[0] // patch[0]) * (image[1] // patch[1])
    rate = config.number("hidden_dropout_prob", 0.0)
    norm = nn.LayerNorm(epsilon=config.number("layer_norm_eps", 1e-12))
    attention = nn.MultiHeadAttention(
        heads,
        head_width=config.size("head_dim", width // heads),
        dropout=config.number("attention_probs_dropout_prob", 0.0),
        use_bias=config.flag("qkv_bias", True),
        output_bias=True,
    )
    function = blocks.activation(config, "hidden_act", "gelu")
    feed = blocks.feed_forward(config.size("intermediate_size", 3072), width, function)
    depth = config.size("num_hidden_layers", 12)

    model = (
        # The shape is declared, or a smaller image would silently get the wrong positions.
        nn.Input("pixels", (None, *shape))
        >> nn.Conv(width, patch, strides=patch, name="patches")
        >> nn.Reshape((-1, width))
        >> nn.ClassToken(name="class_token")
        >> nn.PositionEmbedding(1 + patches, name="positions")
        >> blocks.dropout(rate)
        >> blocks.transformer(
            depth, attention, feed, norm, norm_first=True, attention_dropout=rate, feed_dropout=rate
        )
        >> norm.copy(name="norm")
    )
    pool = nn.FirstStep(name="pool")
    if task == "classify":
        output = blocks.head_dense(config)(len(labels_of(config)), name="output")
        model = model >> pool >> nn.Block([output], name="head")
    return Network(
        model,
        Spec((1, *shape), dtypes.float32),
        _NAMES,
        "vit.",
        spare=("vit.pooler.*", "vit.embeddings.mask_token"),
        hidden="norm",
        vision=Vision("ViT", pool),
    )


VIT = Architecture(_build, {"ViTModel": "features", "ViTForImageClassification": "classify"})

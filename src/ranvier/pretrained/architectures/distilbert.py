"""DistilBERT."""

from ranvier import nn
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Architecture, Network, Stored, Task, labels_of, linear

_LAYER = "distilbert.transformer.layer.{}"
_NAMES: dict[str, Stored | str] = {
    "words": "distilbert.embeddings.word_embeddings",
    "positions": "distilbert.embeddings.position_embeddings",  # Sinusoidal ones are stored too.
    "embedding_norm": "distilbert.embeddings.LayerNorm",
    "blocks/{}/attention/query": linear(f"{_LAYER}.attention.q_lin"),
    "blocks/{}/attention/key": linear(f"{_LAYER}.attention.k_lin"),
    "blocks/{}/attention/value": linear(f"{_LAYER}.attention.v_lin"),
    "blocks/{}/attention/output": linear(f"{_LAYER}.attention.out_lin"),
    "blocks/{}/attention_norm": f"{_LAYER}.sa_layer_norm",
    "blocks/{}/feed/up": linear(f"{_LAYER}.ffn.lin1"),
    "blocks/{}/feed/down": linear(f"{_LAYER}.ffn.lin2"),
    "blocks/{}/feed_norm": f"{_LAYER}.output_layer_norm",
    "head/hidden": linear("pre_classifier"),
    "head/output": linear("classifier"),
}


def _build(config: Config, task: Task) -> Network:
    def size(name: str, alias: str, default: int) -> int:
        return config.size(alias, config.size(name, default))

    width, context = size("dim", "hidden_size", 768), config.size("max_position_embeddings", 512)
    rate, norm = config.number("dropout", 0.1), nn.LayerNorm(epsilon=1e-12)
    attention = nn.MultiHeadAttention(
        size("n_heads", "num_attention_heads", 12), dropout=config.number("attention_dropout", 0.1)
    )
    function = blocks.activation(config, "activation", "gelu")
    feed = blocks.feed_forward(config.size("hidden_dim", 3072), width, function)
    depth = size("n_layers", "num_hidden_layers", 6)
    model = (
        nn.Input("ids")
        >> nn.Embedding(config.size("vocab_size", 30522), width, name="words")
        >> nn.PositionEmbedding(context, name="positions")
        >> norm.copy(name="embedding_norm")
        >> blocks.dropout(rate)
        >> blocks.transformer(depth, attention, feed, norm, norm_first=False, feed_dropout=rate)
    )
    if task == "classify":
        dense = blocks.head_dense(config)
        head = [
            dense(width, "relu", name="hidden"),
            blocks.dropout(config.number("seq_classif_dropout", 0.2)),
            dense(len(labels_of(config)), name="output"),
        ]
        model >>= nn.FirstStep() >> nn.Block(head, name="head")
    return Network(
        model,
        blocks.TOKENS,
        _NAMES,
        "distilbert.",
        context,
        hidden="blocks",
        spare=("vocab_*",),
        redundant=("*.position_ids",),
        copies=blocks.tied_words(config, "vocab_projector", "distilbert"),
    )


DISTILBERT = Architecture(_build, blocks.encoder_classes("DistilBert"))

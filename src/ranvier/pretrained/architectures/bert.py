"""BERT."""

from ranvier import nn, ops
from ranvier.core.tensor import Tensor
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Architecture, Network, Stored, Task, labels_of, linear

_NAMES: dict[str, Stored | str] = {
    "words": "bert.embeddings.word_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "blocks/{}/attention/query": linear("bert.encoder.layer.{}.attention.self.query"),
    "blocks/{}/attention/key": linear("bert.encoder.layer.{}.attention.self.key"),
    "blocks/{}/attention/value": linear("bert.encoder.layer.{}.attention.self.value"),
    "blocks/{}/attention/output": linear("bert.encoder.layer.{}.attention.output.dense"),
    "blocks/{}/attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
    "blocks/{}/feed/up": linear("bert.encoder.layer.{}.intermediate.dense"),
    "blocks/{}/feed/down": linear("bert.encoder.layer.{}.output.dense"),
    "blocks/{}/feed_norm": "bert.encoder.layer.{}.output.LayerNorm",
    "pooler": linear("bert.pooler.dense"),
    "head/output": linear("classifier"),
}


def _first(x: Tensor) -> Tensor:
    return x[:, 0]


def _build(config: Config, task: Task) -> Network:
    config.require(is_decoder=False, position_embedding_type="absolute")
    width, context = config.size("hidden_size", 768), config.size("max_position_embeddings", 512)
    rate = config.number("hidden_dropout_prob", 0.1)
    norm = nn.LayerNorm(epsilon=config.number("layer_norm_eps", 1e-12))
    attention = nn.MultiHeadAttention(
        config.size("num_attention_heads", 12),
        dropout=config.number("attention_probs_dropout_prob", 0.1),
    )
    function = blocks.activation(config, "hidden_act", "gelu")
    feed = blocks.feed_forward(config.size("intermediate_size", 3072), width, function)
    depth = config.size("num_hidden_layers", 12)

    ids = nn.Input("ids")
    words = nn.Embedding(config.size("vocab_size", 30522), width, name="words")
    types = nn.Embedding(config.size("type_vocab_size", 2), width, name="token_types")
    model = (
        nn.Add()(ids >> words, nn.Lambda(ops.subtract)(ids, ids) >> types)
        >> nn.PositionEmbedding(context, name="positions")
        >> norm.copy(name="embedding_norm")
        >> blocks.dropout(rate)
        >> blocks.transformer(
            depth,
            attention,
            feed,
            norm,
            norm_first=False,
            attention_dropout=rate,
            feed_dropout=rate,
        )
    )
    if task == "classify":
        dense = blocks.head_dense(config)
        head = blocks.dropout(config.number("classifier_dropout", rate))
        head >>= dense(len(labels_of(config)), name="output")
        model = model >> nn.Lambda(_first) >> dense(width, "tanh", name="pooler")
        model >>= nn.Block([head], name="head")
    return Network(
        model,
        blocks.TOKENS,
        _NAMES,
        "bert.",
        context,
        spare=("bert.pooler.*", "cls.*"),
        redundant=("*.position_ids",),
        optional=("pooler",),
    )


BERT = Architecture(
    _build,
    {
        "BertModel": "features",
        "BertForMaskedLM": "features",
        "BertForPreTraining": "features",
        "BertForSequenceClassification": "classify",
    },
)

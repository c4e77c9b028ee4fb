"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in their positions and their heads."""

from ranvier import nn
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Architecture, Network, Stored, Task, labels_of, linear


def _body_names(prefix: str) -> dict[str, Stored | str]:
    layer = f"{prefix}.encoder.layer.{{}}"
    return {
        "words": f"{prefix}.embeddings.word_embeddings",
        "segment_types": f"{prefix}.embeddings.token_type_embeddings",
        "positions": f"{prefix}.embeddings.position_embeddings",
        "embedding_norm": f"{prefix}.embeddings.LayerNorm",
        "blocks/{}/attention/query": linear(f"{layer}.attention.self.query"),
        "blocks/{}/attention/key": linear(f"{layer}.attention.self.key"),
        "blocks/{}/attention/value": linear(f"{layer}.attention.self.value"),
        "blocks/{}/attention/output": linear(f"{layer}.attention.output.dense"),
        "blocks/{}/attention_norm": f"{layer}.attention.output.LayerNorm",
        "blocks/{}/feed/up": linear(f"{layer}.intermediate.dense"),
        "blocks/{}/feed/down": linear(f"{layer}.output.dense"),
        "blocks/{}/feed_norm": f"{layer}.output.LayerNorm",
    }


_BERT_NAMES = _body_names("bert") | {
    "pooler": linear("bert.pooler.dense"),
    "head/output": linear("classifier"),
}
_ROBERTA_NAMES = _body_names("roberta") | {
    "head/hidden": linear("classifier.dense"),
    "head/output": linear("classifier.out_proj"),
}


def _encoder(config: Config) -> nn.Layer:
    """All that follows the sum of the embeddings."""
    config.require(is_decoder=False, position_embedding_type="absolute")
    rate = config.number("hidden_dropout_prob", 0.1)
    norm = nn.LayerNorm(epsilon=config.number("layer_norm_eps", 1e-12))
    attention = nn.MultiHeadAttention(
        config.size("num_attention_heads", 12),
        dropout=config.number("attention_probs_dropout_prob", 0.1),
    )
    feed = blocks.feed_forward(
        config.size("intermediate_size", 3072),
        config.size("hidden_size", 768),
        blocks.activation(config, "hidden_act", "gelu"),
    )
    depth = config.size("num_hidden_layers", 12)
    stack = blocks.transformer(
        depth, attention, feed, norm, norm_first=False, attention_dropout=rate, feed_dropout=rate
    )
    return norm.copy(name="embedding_norm") >> blocks.dropout(rate) >> stack


def _head_dropout(config: Config) -> nn.Layer:
    hidden = config.number("hidden_dropout_prob", 0.1)
    return blocks.dropout(config.number("classifier_dropout", hidden))


def _bert(config: Config, task: Task) -> Network:
    width, context = config.size("hidden_size", 768), config.size("max_position_embeddings", 512)
    words = nn.Input("ids") >> nn.Embedding(config.size("vocab_size", 30522), width, name="words")
    types = nn.SegmentEmbedding(config.size("type_vocab_size", 2), name="segment_types")
    model = types(words, nn.Input("segments", optional=True))
    model = model >> nn.PositionEmbedding(context, name="positions") >> _encoder(config)
    if task == "classify":
        dense = blocks.head_dense(config)
        head = [_head_dropout(config), dense(len(labels_of(config)), name="output")]
        model >>= nn.FirstStep() >> dense(width, "tanh", name="pooler")
        model >>= nn.Block(head, name="head")
    return Network(
        model,
        blocks.TOKENS,
        _BERT_NAMES,
        "bert.",
        context,
        hidden="blocks",
        spare=("bert.pooler.*", "cls.*"),
        redundant=("*.position_ids",),
        copies=blocks.tied_words(config, "cls.predictions.decoder", "bert"),
        optional=("pooler",),
    )


def _roberta(config: Config, task: Task) -> Network:
    width, padding = config.size("hidden_size", 768), config.size("pad_token_id", 1, least=0)
    length = config.size("max_position_embeddings", 512, least=padding + 2)
    ids = nn.Input("ids")
    words = ids >> nn.Embedding(config.size("vocab_size", 50265), width, name="words")
    words >>= nn.SegmentEmbedding(config.size("type_vocab_size", 2), name="segment_types")
    positions = ids >> nn.TokenPositions(padding) >> nn.Embedding(length, width, name="positions")
    model = nn.Add()(words, positions) >> _encoder(config)
    if task == "classify":
        dense = blocks.head_dense(config)
        head = [_head_dropout(config), dense(width, "tanh", name="hidden")]
        head += [_head_dropout(config), dense(len(labels_of(config)), name="output")]
        model >>= nn.FirstStep() >> nn.Block(head, name="head")
    return Network(
        model,
        blocks.TOKENS,
        _ROBERTA_NAMES,
        "roberta.",
        length - padding - 1,
        hidden="blocks",
        spare=("roberta.pooler.*", "lm_head.*"),
        redundant=("*.position_ids",),
        copies=blocks.tied_words(config, "lm_head.decoder", "roberta"),
    )


BERT = Architecture(_bert, blocks.encoder_classes("Bert") | {"BertForPreTraining": "features"})
ROBERTA = Architecture(_roberta, blocks.encoder_classes("Roberta"))
XLM_ROBERTA = Architecture(_roberta, blocks.encoder_classes("XLMRoberta"))

"""GPT-2."""

import math

from ranvier import nn
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Architecture, Network, Stored, Task, linear

# Its dense layers are stored as (in, out), as ours are.
_NAMES: dict[str, Stored | str] = {
    "words": "transformer.wte",
    "positions": "transformer.wpe",
    "blocks/{}/attention_norm": "transformer.h.{}.ln_1",
    "blocks/{}/attention/query": Stored("transformer.h.{}.attn.c_attn", part=(0, 3)),
    "blocks/{}/attention/key": Stored("transformer.h.{}.attn.c_attn", part=(1, 3)),
    "blocks/{}/attention/value": Stored("transformer.h.{}.attn.c_attn", part=(2, 3)),
    "blocks/{}/attention/output": "transformer.h.{}.attn.c_proj",
    "blocks/{}/feed_norm": "transformer.h.{}.ln_2",
    "blocks/{}/feed/up": "transformer.h.{}.mlp.c_fc",
    "blocks/{}/feed/down": "transformer.h.{}.mlp.c_proj",
    "norm": "transformer.ln_f",
    "logits": linear("lm_head"),
}
# transformers takes these names too, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _build(config: Config, task: Task) -> Network:
    aliased = {own: config.size(a) for a, own in _ALIASES.items() if a in config.options}
    config = config.changed(**aliased)
    config.require(sliding_window=None, layer_types=None)  # transformers' cache obeys them.
    width, context = config.size("n_embd", 768), config.size("n_positions", 1024)
    heads, depth = config.size("n_head", 12), config.size("n_layer", 12)
    scale = 1 / math.sqrt(width / heads) if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    attentions = [
        nn.MultiHeadAttention(
            heads,
            causal=True,
            dropout=config.number("attn_pdrop", 0.1),
            scale=scale / (index + 1) if by_depth else scale,
        )
        for index in range(depth)
    ]
    function = blocks.activation(config, "activation_function", "gelu_new")
    feed = blocks.feed_forward(config.size("n_inner", 4 * width), width, function)
    norm = nn.LayerNorm(epsilon=config.number("layer_norm_epsilon", 1e-5))
    rate = config.number("resid_pdrop", 0.1)
    tied = task == "generate" and config.flag("tie_word_embeddings", True)
    words, head = blocks.vocabulary(config.size("vocab_size", 50257), width, task, tied=tied)

    model = (
        nn.Input("ids")
        >> words
        >> nn.PositionEmbedding(context, name="positions")
        >> blocks.dropout(config.number("embd_pdrop", 0.1))
        >> blocks.transformer(
            depth,
            attentions,
            feed,
            norm,
            norm_first=True,
            attention_dropout=rate,
            feed_dropout=rate,
        )
        >> norm.copy(name="norm")
        >> head
    )
    masks = ("*.attn.bias", "*.attn.masked_bias")
    copies = {"lm_head.weight": "transformer.wte.weight"} if tied else {}
    return Network(
        model, blocks.TOKENS, _NAMES, "transformer.", context, redundant=masks, copies=copies
    )


GPT2 = Architecture(_build, {"GPT2LMHeadModel": "generate", "GPT2Model": "features"})

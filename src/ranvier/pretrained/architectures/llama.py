"""Llama, and Mistral and Qwen2, which differ from it in their biases and windows."""

import functools
from collections.abc import Sequence

from ranvier import nn
from ranvier.pretrained.architectures import blocks, rope
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Architecture, Network, Stored, Task, linear

_NAMES: dict[str, Stored | str] = {
    "words": "model.embed_tokens",
    "blocks/{}/attention_norm": "model.layers.{}.input_layernorm",
    "blocks/{}/attention/query": linear("model.layers.{}.self_attn.q_proj"),
    "blocks/{}/attention/key": linear("model.layers.{}.self_attn.k_proj"),
    "blocks/{}/attention/value": linear("model.layers.{}.self_attn.v_proj"),
    "blocks/{}/attention/output": linear("model.layers.{}.self_attn.o_proj"),
    "blocks/{}/feed_norm": "model.layers.{}.post_attention_layernorm",
    "blocks/{}/feed/gate": linear("model.layers.{}.mlp.gate_proj"),
    "blocks/{}/feed/up": linear("model.layers.{}.mlp.up_proj"),
    "blocks/{}/feed/down": linear("model.layers.{}.mlp.down_proj"),
    "norm": "model.norm",
    "logits": linear("lm_head"),
}


def _llama(config: Config, task: Task) -> Network:
    bias = config.flag("attention_bias")
    windows = [None] * config.size("num_hidden_layers", 32)
    # transformers' cache obeys these, though its attention does not.
    config.require(sliding_window=None, layer_types=["full_attention"] * len(windows))
    return _build(
        config, task, windows, bias=bias, output_bias=bias, feed_bias=config.flag("mlp_bias")
    )


def _mistral(config: Config, task: Task) -> Network:
    config = _with_defaults(
        config,
        intermediate_size=14336,
        max_position_embeddings=131072,
        num_key_value_heads=8,
        sliding_window=4096,
    )
    config.require(layer_types=None)
    return _build(config, task, [_window(config)] * config.size("num_hidden_layers", 32))


def _qwen2(config: Config, task: Task) -> Network:
    config = _with_defaults(
        config,
        vocab_size=151936,
        intermediate_size=22016,
        max_position_embeddings=32768,
        num_key_value_heads=32,
        sliding_window=4096,
    )
    depth, first = (
        config.size("num_hidden_layers", 32),
        config.size("max_window_layers", 28, least=0),
    )
    window = _window(config) if config.flag("use_sliding_window") else None
    names = ("full_attention", "sliding_attention")
    kinds = config.get("layer_types", [names[index >= first] for index in range(depth)])
    if not isinstance(kinds, list) or len(kinds) != depth or any(k not in names for k in kinds):
        raise config.unsupported("layer_types", f"Each layer must be one of {', '.join(names)}.")
    return _build(config, task, [window if k == names[1] else None for k in kinds], bias=True)


def _with_defaults(config: Config, **defaults: int) -> Config:
    """Those that are not Llama's. Null is no default here: it means no window, or no groups."""
    return Config(config.source, {**defaults, **config.options})


def _window(config: Config) -> int | None:
    return None if config.get("sliding_window") is None else config.size("sliding_window")


def _build(
    config: Config,
    task: Task,
    windows: Sequence[int | None],
    *,
    bias: bool = False,
    output_bias: bool = False,
    feed_bias: bool = False,
) -> Network:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    head_width = config.size("head_dim", width // heads)
    context = config.size("max_position_embeddings", 2048)
    positions = rope.read(config, head_width, context)
    attentions = [
        nn.MultiHeadAttention(
            heads,
            causal=True,
            head_width=head_width,
            kv_heads=config.size("num_key_value_heads", heads),
            rotary=positions.base,
            rotary_stretch=positions.stretch,
            scale=positions.scale,
            window=window,
            use_bias=bias,
            output_bias=output_bias,
            dropout=config.number("attention_dropout", 0.0),
        )
        for window in windows
    ]
    dense = functools.partial(nn.Dense, use_bias=feed_bias)
    inner = config.size("intermediate_size", 11008)
    gate = dense(inner, blocks.activation(config, "hidden_act", "silu"), name="gate")
    feed = nn.Gated(gate, dense(inner, name="up")) >> dense(width, name="down")
    norm = nn.RMSNorm(epsilon=config.number("rms_norm_eps", 1e-6))
    tied = task == "generate" and config.flag("tie_word_embeddings")
    words, head = blocks.vocabulary(config.size("vocab_size", 32000), width, task, tied=tied)

    body = blocks.transformer(len(windows), attentions, feed, norm, norm_first=True)
    model = nn.Input("ids") >> words >> body >> norm.copy(name="norm") >> head
    copies = {"lm_head.weight": "model.embed_tokens.weight"} if tied else {}
    return Network(
        model, blocks.TOKENS, _NAMES, "model.", context, redundant=("*.inv_freq",), copies=copies
    )


LLAMA = Architecture(_llama, {"LlamaForCausalLM": "generate", "LlamaModel": "features"})
MISTRAL = Architecture(_mistral, {"MistralForCausalLM": "generate", "MistralModel": "features"})
QWEN2 = Architecture(_qwen2, {"Qwen2ForCausalLM": "generate", "Qwen2Model": "features"})

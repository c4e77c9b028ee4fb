"""The parts that transformers share."""

import functools
from collections.abc import Callable, Sequence

from ranvier import nn
from ranvier.core import dtypes
from ranvier.core.spec import Spec
from ranvier.nn.activations import ActivationLike
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Task

#: The example of a model that takes text.
TOKENS = Spec((1, 1), dtypes.int64)

_TANH_GELU = functools.partial(nn.activations.gelu, approximate=True)
_ACTIVATIONS: dict[str, ActivationLike] = {
    **{name: name for name in ("gelu", "linear", "mish", "relu", "relu6", "silu", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), _TANH_GELU),
    "gelu_python": "gelu",
    "swish": "silu",
}


def activation(config: Config, option: str, default: str) -> ActivationLike:
    """The activation that an option names in the words of transformers."""
    return config.choice(option, default, _ACTIVATIONS)


def dropout(rate: float) -> nn.Layer:
    """Dropout, or no layer at all at a rate of zero."""
    return nn.Dropout(rate) if rate else nn.Block([])


def feed_forward(inner: int, width: int, function: ActivationLike) -> nn.Layer:
    """The dense layers `up` and `down`, with an activation between them."""
    return nn.Dense(inner, function, name="up") >> nn.Dense(width, name="down")


def transformer(
    depth: int,
    attention: nn.Layer | Sequence[nn.Layer],
    feed: nn.Layer,
    norm: nn.Layer,
    *,
    norm_first: bool,
    attention_dropout: float = 0.0,
    feed_dropout: float = 0.0,
) -> nn.Layer:
    """`depth` residual blocks, each with its own copy of these layers.

    Their paths are `blocks/{}/attention`, `attention_norm`, `feed` and `feed_norm`. Each dropout
    is on the output of that branch. Where the blocks' attentions differ, give a list of them.
    """
    attentions = attention if isinstance(attention, Sequence) else [attention] * depth

    def branch(name: str, layer: nn.Layer, rate: float) -> nn.Layer:
        body, own_norm = layer.copy(name=name) >> dropout(rate), norm.copy(name=f"{name}_norm")
        return nn.Residual(own_norm >> body) if norm_first else nn.Residual(body) >> own_norm

    def block(index: int) -> nn.Layer:
        attend = branch("attention", attentions[index], attention_dropout)
        return nn.Block([attend, branch("feed", feed, feed_dropout)], name=str(index))

    return nn.Block([block(index) for index in range(depth)], name="blocks")


def vocabulary(count: int, width: int, task: Task, *, tied: bool) -> tuple[nn.Layer, nn.Layer]:
    """A language model's first layer, `words`, and its last: `logits`, `words` again, or none."""
    if task != "generate":
        return nn.Embedding(count, width, name="words"), nn.Block([])
    if tied:
        words = nn.TiedEmbedding(count, width, name="words")
        return words, words
    return nn.Embedding(count, width, name="words"), nn.Dense(count, use_bias=False, name="logits")


def head_dense(config: Config) -> Callable[..., nn.Dense]:
    """Makes dense layers that start as transformers starts those of a new head."""
    start = nn.initializers.normal(config.number("initializer_range", 0.02))
    return functools.partial(nn.Dense, kernel_initializer=start)


def encoder_classes(stem: str) -> dict[str, Task]:
    """The classes of a text encoder. A masked language model gives its hidden states."""
    return {
        f"{stem}Model": "features",
        f"{stem}ForMaskedLM": "features",
        f"{stem}ForSequenceClassification": "classify",
    }


def tied_words(config: Config, output: str, prefix: str) -> dict[str, str]:
    """The `copies` of a text encoder, whose masked language model ends in the module `output`."""
    copies = {f"{output}.weight": f"{prefix}.embeddings.word_embeddings.weight"}
    return copies if config.flag("tie_word_embeddings", True) else {}

"""Generating from a small Llama, with a cache of keys and values and without."""

import numpy as np

from benchmarks.worker import Figures, best_seconds
from ranvier import nn

_IDS, _WIDTH, _LAYERS, _PROMPT, _NEW = 4096, 256, 4, 192, 64


def tokens(budget: float) -> Figures:
    """Seconds for each greedy token from 193 to 256, which are the same both ways."""
    model = llama(_IDS, _WIDTH, 3 * _WIDTH, _LAYERS, 8, 2)
    prompt = np.random.default_rng(0).integers(0, _IDS, (1, _PROMPT))
    weights = model.init(prompt)
    decoder = nn.Decoder(model, weights)
    first, start = decoder.prefill(prompt)

    def cached():
        logits, state, made = first, start.take([0]), []
        for _ in range(_NEW):
            made.append(logits.argmax(axis=-1))
            logits, state = decoder.step(made[-1], state)
        return np.concatenate(made)

    def recomputed():
        # At one padded length, so that this too is compiled once.
        ids = np.pad(prompt, ((0, 0), (0, _NEW)))
        for place in range(_PROMPT, _PROMPT + _NEW):
            ids[0, place] = model.predict(weights, ids)[0, place - 1].argmax()
        return ids[0, _PROMPT:]

    if not np.array_equal(cached(), recomputed()):
        raise AssertionError("The cache changed a token.")
    return {
        f"{fn.__name__}_token_s": best_seconds(fn, budget) / _NEW for fn in (cached, recomputed)
    }


def llama(ids: int, width: int, hidden: int, layers: int, heads: int, kv_heads: int) -> nn.Model:
    """A Llama of these sizes."""
    x = nn.Input("ids") >> nn.Embedding(ids, width)
    for _ in range(layers):
        attend = nn.MultiHeadAttention(
            heads, kv_heads=kv_heads, rotary=10000, causal=True, use_bias=False
        )
        x = x >> nn.Residual(nn.RMSNorm() >> attend)
        normed = x >> nn.RMSNorm()
        gate, up = (normed >> nn.Dense(hidden, f, use_bias=False) for f in ("silu", None))
        x = nn.Add()(x, nn.Multiply()(gate, up) >> nn.Dense(width, use_bias=False))
    return x >> nn.RMSNorm() >> nn.Dense(ids, use_bias=False)

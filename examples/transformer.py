"""Train a character-level transformer, and let it write.

Without `--text` it reads the part of the Python Language Reference that ships with Python for
`help()`, by the Python Software Foundation and its contributors.
"""

from pathlib import Path
from pydoc_data.topics import topics

import cyclopts
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ranvier as rv
from ranvier import data, nn, optim, train

CONTEXT, WIDTH, HEADS, BLOCKS = 32, 64, 4, 2
SHORTEST_TEXT = 1200  # For one batch to train on, and a row to validate on.


def language_reference() -> str:
    """Its words, without the layout and the rules of tables."""
    return " ".join(word for word in " ".join(topics.values()).split() if word.strip("+-=|*"))


def build_model(characters: int) -> nn.Model:
    """From `(batch, steps)` characters to the logits of the one that follows each."""
    model = nn.Input("ids") >> nn.Embedding(characters, WIDTH) >> nn.PositionEmbedding(CONTEXT)
    for _ in range(BLOCKS):
        attend = nn.LayerNorm() >> nn.MultiHeadAttention(HEADS, causal=True)
        think = nn.LayerNorm() >> nn.Dense(4 * WIDTH, activation="gelu") >> nn.Dense(WIDTH)
        model = model >> nn.Residual(attend) >> nn.Residual(think)
    return model >> nn.LayerNorm() >> nn.Dense(characters)


def sample(model: nn.Model, weights: nn.Weights, prompt, length: int, temperature: float):
    """The `length` characters that follow `prompt`, drawn in one compiled call."""
    _, apply = model.build()

    def draw(window, key):
        logits = apply(weights, window[None])[0, -1]
        following = rv.random.categorical(key, logits / temperature)
        return rv.concat([window[1:], following[None]]), following

    keys = rv.random.split(rv.random.key(0), length)
    return rv.jit(lambda: rv.scan(draw, prompt, keys)[1])()


def main(
    text: Path | None = None, epochs: int = 3, length: int = 400, temperature: float = 0.7
) -> None:
    """Learn from the first 95% of a text, and go on from the start of the rest.

    Parameters
    ----------
    text
        A UTF-8 file to learn from.
    epochs
        Passes over the text.
    length
        How many characters to write.
    temperature
        Above zero. Lower is more cautious.
    """
    source = text.read_text("utf-8") if text else language_reference()
    if len(source) < SHORTEST_TEXT:
        raise SystemExit(f"The text needs {SHORTEST_TEXT} characters, but has {len(source)}.")
    alphabet, ids = np.unique(list(source), return_inverse=True)
    windows = sliding_window_view(ids, CONTEXT + 1)[::CONTEXT]
    training, validation = np.split(windows, [len(windows) * 95 // 100])

    model = build_model(len(alphabet))
    batches = data.batches((training[:, :-1], training[:, 1:]), 32, shuffle=True, drop_last=True)
    steps = epochs * len(batches)
    rate = optim.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 10, steps)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(rate))
    loop = train.trainer(model >> nn.Activation("softmax"), "categorical_cross_entropy", optimizer)
    loop = loop.validate(data.batches((validation[:, :-1], validation[:, 1:]), 128))
    state = loop.run(batches, epochs=epochs)
    print(f"Held-out nats per character: {state.metrics['validation_loss']:.3f}")

    prompt = validation[0, :-1]
    written = sample(model, state.weights, prompt, length, temperature)
    print("".join(alphabet[[*prompt, *written.tolist()]]))


if __name__ == "__main__":
    cyclopts.run(main)

"""Print the table of docs/quantization.md: what int8 changes in three pretrained models."""

from pydoc_data.topics import topics

import numpy as np

import ranvier as rv
from benchmarks.inference.materials import DISTILGPT2, MINILM, SMOLLM, prose, weight_bytes
from ranvier import nn, pretrained

WORDS = 60
PASSAGES, TOKENS = 6, 320


def cosines(wide: pretrained.Pretrained, narrow: pretrained.Pretrained) -> str:
    texts = [" ".join(topic.split()[:WORDS]) for topic in topics.values()]
    found = np.sum(wide.embed(texts) * narrow.embed(texts), axis=1)
    return f"Cosine of the embeddings | {found.mean():.4f} on average, {found.min():.4f} at least"


def surprise(writer: pretrained.Pretrained, ids: np.ndarray) -> float:
    logits = writer.model.predict(writer.weights, ids[None])[0]
    return float(nn.losses.categorical_cross_entropy(ids[1:], logits[:-1], from_logits=True))


def perplexities(wide: pretrained.Pretrained, narrow: pretrained.Pretrained, name: str) -> str:
    passages = prose(name, PASSAGES, TOKENS)
    rises = np.array([surprise(narrow, ids) - surprise(wide, ids) for ids in passages])
    whole, least, most = np.expm1([rises.mean(), rises.min(), rises.max()])
    return f"Perplexity | {whole:+.1%} in all, and from {least:+.1%} to {most:+.1%} by passage"


def main() -> None:
    print("| Model | Measure | int8 against float32 | Memory of the weights |\n|---|---|---|---|")
    for name in (MINILM, SMOLLM, DISTILGPT2):
        stored = pretrained.load(name)
        wide = stored.replace(weights=rv.tree.map(lambda x: x.astype(rv.float32), stored.weights))
        narrow = wide.quantize("int8")
        change = cosines(wide, narrow) if name == MINILM else perplexities(wide, narrow, name)
        share = weight_bytes(narrow.weights) / weight_bytes(wide.weights)
        print(f"| {name.partition('/')[2]} | {change} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()

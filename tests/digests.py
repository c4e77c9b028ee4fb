"""Short runs of the five benchmark jobs, and the hash of the weights that each must end with.
Likewise the embeddings and the generated tokens of two small seeded models, in each precision,
and the factors, solutions and gradients of some linear systems.

`python -m tests.digests` checks them on this machine, with nothing but Ranvier installed. A digest
may change only with a deliberate change to the arithmetic of a layer, loss, optimizer or primitive.
"""

import hashlib
import sys

import numpy as np

import ranvier as rv
from benchmarks.jobs import JOBS
from benchmarks.models import build_trainer
from ranvier import nn

DIGESTS = {
    "small-mlp": "abd7a4eea80fb99c1e64eb02",
    "wide-mlp": "4396fd90085554c0569004e7",
    "cnn": "bc0402aa70fcc54d88bf6dbd",
    "lstm": "70652d708097f06e4101a4c9",
    "encoder": "f1fc6ae97e5634eeeda7c2f7",
}
MIXED_DIGESTS = {"mixed-bfloat16": "328684f267a9221c5f400bd3"}
INFERENCE_DIGESTS = {
    "embed-float32": "2176f46df9f6ffe29c3f7908",
    "embed-int8": "6db195729e23e2bd84443212",
    "generate-float32": "508e425b887dbef559815225",
    "generate-bfloat16": "079a1ed1e9731c941b4c92a7",
    "generate-int8": "3cde9d61617d735afafb0123",
}
SYSTEM_DIGESTS = {
    "systems-float32": "57b39d0637ac3c0d781f760e",
    "systems-float64": "2a917be4ef97f61ff006559a",
}
_TEXTS = [[5, 90, 141, 7, 33, 2, 18, 64, 101], [77, 3, 12]]


def digest(name):
    """The hash of what the job or the model of this name gives."""
    with rv.use_backend("native"):
        task, _, precision = name.partition("-")
        run = {"embed": _embedded, "generate": _generated, "mixed": _mixed, "systems": _solved}.get(
            task
        )
        values = run(precision) if run else _trained(name)
    return hashlib.sha256(b"".join(np.asarray(v).tobytes() for v in values)).hexdigest()[:24]


def _stored(model, precision):
    weights = model.init(np.zeros((1, 1), int))
    if precision == "int8":
        return nn.quantize(model, weights, precision)[1]
    return rv.tree.map(lambda x: rv.asarray(np.asarray(x).astype(precision)), weights)


def _embedded(precision):
    """An encoder like BERT. Its widths are enough for panels, blocks and a short last run."""
    attend = nn.Residual(nn.MultiHeadAttention(4)) >> nn.LayerNorm()
    feed = nn.Residual(nn.Dense(400, "gelu") >> nn.Dense(128)) >> nn.LayerNorm()
    model = nn.Input("ids") >> nn.Embedding(150, 128) >> attend >> feed >> nn.GlobalAvgPool()
    return [model.predict(_stored(model, precision), _TEXTS * 2)]


def _generated(precision):
    """The logits and the likeliest token of each step of a decoder like Llama."""
    words, attend = nn.TiedEmbedding(150, 128), nn.MultiHeadAttention(4, rotary=1e4, causal=True)
    feed = nn.Gated(nn.Dense(400, "silu"), nn.Dense(400)) >> nn.Dense(128)
    block = nn.Residual(nn.RMSNorm() >> attend) >> nn.Residual(nn.RMSNorm() >> feed)
    model = nn.Input("ids") >> words >> block >> nn.RMSNorm() >> words
    decoder = nn.Decoder(model, _stored(model, precision), capacity=32)
    logits, state = decoder.prefill(_TEXTS[:1])
    values = [logits]
    for _ in range(8):
        tokens = logits.argmax(-1).astype(np.int64)
        logits, state = decoder.step(tokens, state)
        values += [tokens, logits]
    return values


def _solved(precision):
    """Two matrices of two slabs, of which the second ends in part of a square."""
    la = rv.linalg

    def results(a):
        factor = la.cholesky(a @ a.mT + rv.eye(115))
        x = la.solve_triangular(factor, la.solve(a, factor), lower=True)
        return rv.sum(x) + rv.sum(la.slogdet(a).logabsdet), [x, la.det(a / 6), la.inv(a), la.lu(a)]

    a = rv.random.normal(rv.random.key(3), (2, 115, 115), dtype=precision)
    return rv.tree.leaves(rv.jit(rv.value_and_grad(results, has_aux=True))(a))


def _mixed(precision):
    """Two steps and a prediction in mixed precision, with odd sizes and several blocks of terms."""
    model = nn.Input("x") >> nn.Dense(401, "gelu") >> nn.Dense(130, "softmax")
    model = model.mixed_precision(precision)
    x = rv.random.normal(rv.random.key(1), (38, 70))
    y = rv.random.randint(rv.random.key(2), (38,), 0, 130)
    loop = rv.train.trainer(model, "categorical_cross_entropy", rv.optim.adam(1e-2))
    weights = loop.run(rv.data.batches((x, y), 19), progress=False).weights
    return [*rv.tree.leaves(weights), model.predict(weights, x)]


def _trained(name):
    """The weights and the loss after two shuffled steps."""
    job = JOBS[name]
    rows = 2 * job.batch
    x = rv.random.normal(rv.random.key(1), (rows, *job.example))
    y = rv.random.randint(rv.random.key(2), (rows,), 0, job.classes)
    batches = rv.data.batches((x, y), job.batch, shuffle=True)
    state = build_trainer(job).run(batches, progress=False)
    return [*rv.tree.leaves(state.weights), state.history[-1]["loss"]]


if __name__ == "__main__":
    wrong, recorded = 0, DIGESTS | MIXED_DIGESTS | INFERENCE_DIGESTS | SYSTEM_DIGESTS
    for name in sys.argv[1:] or recorded:
        found = digest(name)
        wrong += found != recorded[name]
        print(name, found, "as recorded" if found == recorded[name] else "DIFFERS", flush=True)
    sys.exit(bool(wrong))

"""Single calls: what it costs to get in and out of compiled code, and one large matrix product."""

from functools import partial

import numpy as np

from benchmarks.jobs import JOBS
from benchmarks.worker import Figures
from ranvier.bench import compare

MATMUL_SIZES = {"standard": (1024, 1024, 1024), "awkward": (1021, 769, 1153), "large": (2048,) * 3}


def stack(contender: str, budget: float) -> Figures:
    """Sum 35 vectors, fed as nested lists, or as tensors stacked outside or inside the `jit`."""
    xp, jit = _library(contender)
    lists = np.random.default_rng(0).random((35, 100)).tolist()
    vectors = [xp.asarray(row, dtype=xp.float32) for row in lists]
    # JAX reads lists several times faster by way of NumPy, and `jit` takes the array as it is.
    from_lists = np.asarray if contender == "jax" else xp.asarray

    def summarize(t):
        return xp.sum(t * 2.5 * 2.5, axis=0) / 35 + xp.sum(t, axis=0) / 35

    of_matrix = jit(summarize)
    of_vectors = jit(lambda vectors: summarize(xp.stack(vectors)))
    ways = {
        "from_lists_s": lambda: of_matrix(from_lists(lists, dtype=xp.float32)).tolist(),
        "stacked_outside_s": lambda: of_matrix(xp.stack(vectors)).tolist(),
        "stacked_inside_s": lambda: of_vectors(vectors).tolist(),
    }
    for way in ways.values():
        np.testing.assert_allclose(way(), 7.25 * np.mean(lists, axis=0), rtol=1e-5)
    return _medians(ways, budget)


def predict(contender: str, budget: float) -> Figures:
    """One row through the `small-mlp` model, NumPy in and out."""
    job = JOBS["small-mlp"]
    row = job.data()[0][:1]
    _, jit = _library(contender)
    if contender == "jax":
        import jax

        from benchmarks.contenders import with_jax

        weights = jax.device_put(with_jax.initial_parameters(job))
        forward = jit(lambda weights, x: jax.nn.softmax(with_jax.logits(job, weights, x)))
    else:
        from benchmarks.models import build_model

        model = build_model(job)
        weights, forward = model.init(row), model.predict
    return _medians({"call_s": lambda: np.asarray(forward(weights, row))}, budget)


def matmul(contender: str, size: str, budget: float) -> Figures:
    """A float32 matrix product on every core. For NumPy this is its BLAS's SGEMM."""
    xp, jit = _library(contender)
    rows, depth, columns = MATMUL_SIZES[size]
    generator = np.random.default_rng(0)
    left = generator.standard_normal((rows, depth), dtype=np.float32)
    right = generator.standard_normal((depth, columns), dtype=np.float32)
    operands = xp.asarray(left), xp.asarray(right)
    product = jit(lambda left, right: left @ right)
    best = compare({"product": lambda: product(*operands)}, budget / 4, budget)["product"].min
    # Checked last, because BLAS's threads go on spinning after a call.
    np.testing.assert_allclose(np.asarray(product(*operands)), left @ right, atol=1e-2)
    return {"call_s": best, "per_gflop_s": best / (2e-9 * rows * depth * columns)}


def top_k(contender: str, budget: float) -> Figures:
    """The 50 greatest of 50,257 logits, compiled and not. PyTorch has one way for both."""
    logits = np.random.default_rng(0).standard_normal(50_257, dtype=np.float32)
    if contender == "torch-eager":
        import torch

        x = torch.from_numpy(logits)
        compiled = plain = partial(torch.topk, k=50)
    else:
        rv, jit = _library(contender)
        x, plain = rv.asarray(logits), partial(rv.top_k, k=50)
        compiled = jit(plain)
    for select in (compiled, plain):
        assert select(x).indices.tolist() == np.argsort(-logits)[:50].tolist()
    return _medians({"call_s": lambda: compiled(x), "unjitted_s": lambda: plain(x)}, budget)


def _library(contender):
    """The contender's array namespace and its `jit`."""
    if contender == "numpy":
        return np, lambda function: function
    if contender == "jax":
        import jax

        return jax.numpy, jax.jit
    import ranvier as rv

    rv.set_backend(contender.removeprefix("ranvier-"))
    return rv, rv.jit


def _medians(ways, budget):
    report = compare(ways, warmup=budget / 8, time=budget / 2)
    return {name: result.median for name, result in report.items()}

"""A backend that has no kernel for a heavy primitive never meets one."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn
from ranvier.backends.numpy import NumpyBackend
from ranvier.core import devices
from ranvier.core import primitives as p
from ranvier.core.graph import nested_graphs
from ranvier.core.primitive import HEAVY
from ranvier.core.primitives.quantized import MATRICES


class PlainBackend(rv.Backend):
    def run(self, primitive, buffers, params, device):
        inside = [each.primitive.name for graph in nested_graphs(params) for each in graph.walk()]
        assert HEAVY.isdisjoint([primitive.name, *inside])
        return NumpyBackend().run(primitive, buffers, params, device)


def attend(x):
    return rv.sum(nn.functional.attention(x, x, x, causal=True) ** 2)


CASES = {
    "top_k": lambda x: rv.top_k(rv.where(x > 1, rv.nan, rv.round(x)), 3),
    "quantized_product": lambda x: p.quantized_product(
        rv.reshape(x, (1, 120)), rv.eye(120, dtype=rv.int8), geometry=MATRICES
    ),
    "attention": attend,
    "gradient": rv.grad(attend),
    "in a loop": lambda x: rv.scan(lambda total, x: (total + attend(x[None]), None), 0.0, x)[0],
}


@pytest.mark.parametrize("wrap", [rv.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize("fn", CASES.values(), ids=CASES)
def test_the_portable_forms_give_the_references_results(fn, wrap, monkeypatch):
    backend = PlainBackend()
    backend.name = "plain"
    monkeypatch.setitem(devices._backends, "plain", backend)
    x = np.random.default_rng(0).normal(size=(2, 5, 2, 6)).astype(np.float32)
    results = []
    for name in ("plain", "numpy"):
        with rv.use_backend(name):
            results.append(rv.tree.leaves(wrap(fn)(rv.asarray(x))))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(found, expected)

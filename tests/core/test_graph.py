import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ranvier as rv
from ranvier.core import passes, tracing

VECTOR = rv.Spec((2,), rv.float32)

PROGRAM = """
import ranvier as rv

def loss(params, xs):
    def step(h, x):
        h = rv.tanh(h @ params["w"] + params["b"] + x @ params["u"])
        return rv.cond(h[0] > 0, lambda: h * params["b"], lambda: rv.sin(h)), h
    return rv.sum(rv.scan(step, params["b"], xs)[1])

params = {name: rv.ones(2 if name == "b" else (2, 2)) for name in {"w", "u", "b"}}
print(rv.make_graph(rv.vmap(rv.grad(loss), (None, 0)))(params, rv.ones((3, 4, 2))).fingerprint)
"""


def graph_of(fn, spec=VECTOR):
    return rv.make_graph(fn)(spec)


def test_printing_shows_constants_and_nested_graphs():
    start = rv.ones(())
    graph = graph_of(lambda xs: rv.scan(lambda c, x: (c * x, None), start, xs))
    assert str(graph).splitlines() == [
        "graph(v1: float32[2]):",
        "  v0: float32[] = constants",
        "  v2: float32[] = "
        "scan(v0, v1, body=<graph>, carries=1, consts=0, length=2, reverse=False)",
        "    graph(v0: float32[], v1: float32[]):",
        "      v2: float32[] = mul(v0, v1)",
        "      return v2",
        "  return v2",
    ]


def test_fingerprints_are_equal_in_every_process():
    found = {
        subprocess.check_output(
            [sys.executable, "-c", PROGRAM], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        ).strip()
        for seed in ("1", "2", "3")
    }
    (fingerprint,) = found
    assert len(bytes.fromhex(fingerprint)) == 32


def test_fingerprints_tell_graphs_apart():
    graphs = [
        graph_of(lambda x: x + 0.0),
        graph_of(lambda x: x + -0.0),
        graph_of(lambda x: 0.0 + x),
        graph_of(lambda x: x + 0.0, rv.Spec((3,), rv.float32)),
        graph_of(lambda x: x + 0.0, rv.Spec((2,), rv.float16)),
        graph_of(lambda x: x + np.float32([1, 2])),
        graph_of(lambda x: x + np.float32([1, 3])),
        graph_of(lambda x: rv.cond(True, rv.sin, rv.cos, x)),
        graph_of(lambda x: rv.cond(True, rv.cos, rv.sin, x)),
    ]
    assert len({graph.fingerprint for graph in graphs}) == len(graphs)


def test_labels_and_lines_are_not_in_the_fingerprint():
    with tracing.recording_lines(), tracing.named_scope("layer"):
        labelled = graph_of(lambda x: -x)
    assert labelled.equations[0].origin.line.startswith(__file__)
    assert labelled.fingerprint == graph_of(lambda x: -x).fingerprint


def test_a_graph_is_plain_data():
    double = rv.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, c: (2 * c,))
    offset = rv.ones(2)
    clone = pickle.loads(pickle.dumps(graph := graph_of(lambda x: double(x) + offset)))
    assert clone.fingerprint == graph.fingerprint
    assert tracing.evaluate(clone, [rv.ones(2)])[0].tolist() == [3, 3]


def test_a_graph_unpickles_in_a_process_that_has_not_used_its_primitives():
    graph = graph_of(lambda x: rv.fft.fft(rv.linalg.solve(rv.linalg.cholesky(rv.eye(2)), x)))
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).fingerprint)"
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(graph))
    assert printed.decode().strip() == graph.fingerprint


@pytest.mark.parametrize(
    ("fn", "name", "count"),
    [
        (lambda x: rv.sin(x) + rv.sin(x), "sin", 1),
        (lambda x: (x * 0.0, x * -0.0), "mul", 2),
        (lambda x: [rv.debug.print("{}", x) for _ in range(2)], "callback", 2),
    ],
)
def test_merging_duplicates(fn, name, count):
    merged = passes.merge_duplicates(graph_of(fn))
    assert [step.primitive.name for step in merged.equations].count(name) == count

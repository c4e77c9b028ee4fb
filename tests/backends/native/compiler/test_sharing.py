"""Long products are shared evenly between threads, with the bits that one thread gives."""

import math

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.program import Region
from ranvier.backends.native.target import make_target
from tests.backends.native.targets import compiled_for

BLOCK = 384


def transposed_product(a, b):
    return a.T @ b


def busiest_share(program, threads):
    """The part of the work that the busiest thread does."""
    busiest = total = 0
    for each in program.body:
        chunks, stages = (each.chunks, each.stages) if isinstance(each, Region) else (1, [each])
        cycles = sum(stage.cycles for stage in stages)
        busiest, total = busiest + cycles * math.ceil(chunks / threads), total + cycles * chunks
    return busiest / total


@pytest.mark.parametrize(
    ("terms", "threads"), [(784, 2), (2048, 2), (7 * BLOCK, 2), (21 * BLOCK, 2), (7 * BLOCK, 4)]
)
def test_no_thread_has_much_more_than_its_share(terms, threads):
    graph = rv.make_graph(transposed_product)(*[rv.Spec((terms, 128), rv.float32)] * 2)
    assert busiest_share(schedule(graph, threads), threads) * threads < 1.06


@pytest.mark.parametrize(("terms", "threads"), [(400, 2), (784, 2), (2048, 2), (7 * BLOCK, 4)])
def test_blocks_are_added_in_order_however_they_are_shared(terms, threads):
    a, b = np.random.default_rng(0).standard_normal((2, terms, 128), np.float32)
    one_block = compiled_for(make_target(None, 1), transposed_product, a[:BLOCK], b[:BLOCK])
    padded = [np.pad(x, ((0, -terms % BLOCK), (0, 0))).reshape(-1, BLOCK, 128) for x in (a, b)]
    expected = sum(one_block(*pair)[0] for pair in zip(*padded, strict=True))
    (result,) = compiled_for(make_target(None, threads), transposed_product, a, b)(a, b)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_allclose(result, a.T.astype(float) @ b, atol=1e-3)

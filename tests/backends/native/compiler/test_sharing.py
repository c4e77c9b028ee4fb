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


def ones(*shapes):
    return [rv.Spec(shape, rv.float32) for shape in shapes]


def regions(fn, threads, *shapes):
    program = schedule(rv.make_graph(fn)(*ones(*shapes)), threads)
    return [each for each in program.body if isinstance(each, Region)]


@pytest.mark.parametrize("threads", [2, 16, 64])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("weight", [(576, 1536), (768, 50257)])
def test_every_thread_has_a_part_of_a_product_of_few_rows(rows, weight, threads):
    products = regions(rv.matmul, threads, (rows, weight[0]), weight)
    assert products[0].chunks >= min(threads, weight[1] // 64)


def test_many_threads_cut_a_product_along_its_rows_and_its_columns():
    *_, region = regions(rv.matmul, 64, (512, 2048), (2048, 2048))
    (stage,) = region.stages
    assert len(region.grid) > 1
    assert region.chunks >= 4 * 64  # So that the others can make up for a slow core.
    assert stage.bytes < 4 * 2048 * 2048 / 8


def test_a_panel_that_many_chunks_would_pack_is_packed_once():
    copy, product = regions(lambda a, b: a @ b[:, :64], 64, (2048, 384), (384, 4096))
    assert "copy" in str(copy.stages[0])
    assert copy.writes <= product.reads


def numbered(a, b):
    rows, columns = rv.arange(a.shape[0])[:, None], rv.arange(b.shape[0])
    return rv.tanh(a @ b.T) + (rows * 7 + columns).astype(a.dtype)


def attend(q, k, v):
    return rv.nn.activations.softmax(q @ k.mT) @ v


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (numbered, [(251, 200), (256, 200)]),
        (numbered, [(256, 200), (257, 200)]),
        (lambda a, b: a @ b[:, :64], [(2048, 384), (384, 1024)]),
        (attend, [(3, 192, 64)] * 3),
    ],
)
def test_a_grid_gives_the_bits_of_one_thread(fn, shapes, threads):
    arguments = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    alone, shared = (compiled_for(make_target(None, n), fn, *arguments) for n in (1, threads))
    (expected,) = alone(*arguments)
    for _ in range(3):
        np.testing.assert_array_equal(shared(*arguments)[0], expected)

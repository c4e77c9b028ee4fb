"""Products too large for the random graphs, which are cut into stacks and bands and are packed."""

import numpy as np
import pytest

import ranvier as rv
from tests.backends.native.random_graphs import SHAPES, run, shaped_like


@pytest.mark.parametrize("registers", SHAPES, ids=["host", "avx-512", "neon"])
@pytest.mark.parametrize(
    ("rows", "terms", "columns", "dtype"),
    [
        (512, 77, 67, np.float32),  # One block.
        (509, 701, 611, np.float32),  # A short tile, block, strip, stack and band.
        (5, 330, 1100, np.float32),
        (251, 650, 331, np.float64),
        (300, 400, 130, np.int32),
    ],
)
def test_transposed_factors_whose_terms_crowd_the_cache(registers, rows, terms, columns, dtype):
    random = np.random.default_rng(0)
    a, b, bias = (
        random.integers(-3, 4, shape).astype(dtype)
        for shape in ((terms, 512), (terms, columns), (columns,))
    )

    def product(a, b, bias):
        return a[:, 512 - rows :].T @ b + bias

    arguments = [rv.asarray(x) for x in (a, b, bias)]
    graph = rv.make_graph(product)(*arguments)
    for threads in (1, 3):
        (result,) = run(graph, arguments, shaped_like(registers, threads))
        np.testing.assert_array_equal(result, product(*(x.astype(float) for x in (a, b, bias))))

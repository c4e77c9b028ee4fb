"""Products too large for the random graphs, which are cut into stacks and bands and are packed."""

import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.core import tracing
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


def head_gradients(rows, depth, classes):
    def loss(parameters, labels):
        x, weight = parameters
        return rv.nn.losses.categorical_cross_entropy(labels, x @ weight, from_logits=True)

    shapes = ((rows, depth), (depth, classes))
    parameters = [rv.Spec(shape, rv.float32) for shape in shapes]
    return rv.make_graph(rv.value_and_grad(loss))(parameters, rv.Spec((rows,), rv.int64))


def test_a_wide_cross_entropy_keeps_its_gradient_whole_and_little_else():
    program = schedule(head_gradients(4096, 256, 8192), 2)
    assert program.arena_size < 1.3 * 4096 * 8192 * 4
    assert " times" in str(program)


def test_no_transposed_weight_is_copied():
    weight, gradient = rv.Spec((2048, 2048), rv.float32), rv.Spec((512, 2048), rv.float32)
    program = schedule(rv.make_graph(lambda g, w: g @ w.T)(gradient, weight), 2)
    assert "copy" not in str(program)


def pattern(*shape, like):
    return rv.asarray(np.arange(np.prod(shape)).reshape(shape) % 5 - 2, dtype=like.dtype)


# Each takes gathered rows, of shape (groups, rows, length), and a width.
USES_OF_ROWS = {
    "layer": lambda x, n: x.reshape((-1, x.shape[-1])) @ pattern(x.shape[-1], n, like=x),
    "shared": lambda x, n: x @ pattern(x.shape[-1], n, like=x),
    "batched": lambda x, n: x @ pattern(len(x), x.shape[-1], n, like=x),
    "batched gradient": lambda x, n: x.mT @ pattern(len(x), x.shape[1], n, like=x),
    "groups as terms": lambda x, n: rv.permute_dims(x, (1, 2, 0)) @ pattern(len(x), n, like=x),
    "gradient": lambda x, n: (
        x.reshape((-1, x.shape[-1])).T @ pattern(len(x) * x.shape[1], n, like=x)
    ),
    "flattened": lambda x, n: x.reshape((len(x), -1)) @ pattern(x.size // len(x), n, like=x),
    "transposed result": lambda x, n: (x @ pattern(x.shape[-1], n, like=x) + 1).mT,
    "square": lambda x, n: x @ x.mT,
}


@pytest.mark.parametrize("seed", range(72))
def test_products_of_rows_that_a_loop_gathers(seed):
    random = np.random.default_rng(seed)
    use = list(USES_OF_ROWS.values())[seed % len(USES_OF_ROWS)]
    groups, rows, length, width = (
        int(random.choice(sizes))
        for sizes in ([1, 1, 3], [1, 7, 64, 131], [64, 77, 512, 700], [1, 1, 5, 48, 130])
    )
    dtype, step = random.choice([np.float32, np.float64, np.int32]), int(random.choice([1, 1, -2]))
    table = rv.asarray(random.integers(-3, 4, (50, length * abs(step))).astype(dtype))
    picks = rv.asarray(random.integers(50, size=(2, groups, rows)))

    def products(table, picks):
        table = table[:, ::step]
        return rv.scan(lambda _, chosen: (0, use(table[chosen], width)), 0, picks)[1]

    expected = rv.jit(products, backend="numpy")(table, picks)
    graph, constants = tracing.trace(lambda *xs: [products(*xs)], [table.spec, picks.spec])
    target = shaped_like(SHAPES[seed // len(USES_OF_ROWS) % 3], 1 + seed % 4)
    np.testing.assert_array_equal(run(graph, [*constants, table, picks], target)[0], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(("rows", "terms"), [(1, 2999), (2, 8), (9, 77), (23, 701), (64, 128)])
def test_dots_that_pair_rows_have_the_bits_of_any_other_product(rows, terms, dtype):
    random = np.random.default_rng(0)
    a, b = (rv.asarray((9 * random.normal(size=(rows, terms))).astype(dtype)) for _ in range(2))
    paired = rv.jit(lambda a, b: a[:, None, :] @ b[:, :, None], backend="native")(a, b)
    every = rv.jit(lambda a, b: a @ rv.concat([b, b]).T, backend="native")(a, b)
    np.testing.assert_array_equal(np.ravel(paired), np.diagonal(every))

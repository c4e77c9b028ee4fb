"""Each rule against the `numpy` backend, at the edges where XLA's own meaning differs."""

import itertools

import jax
import numpy as np
import pytest

import ranvier as rv
from ranvier.core import compilation, dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.cache import BoundedCache
from ranvier.core.conversion import to_tensor

RANDOM = np.random.default_rng(0)


@pytest.fixture
def rules_for_gpus(monkeypatch):
    """Where a rule has a form of its own for CUDA, use that on any device."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cuda, default: cuda(*x))
    monkeypatch.setattr(compilation, "_executables", BoundedCache(8))


def results_on(device, function, arrays):
    graph, _ = tracing.trace(function, [rv.Spec(x.shape, x.dtype) for x in arrays])
    with rv.use_backend(device):
        tensors = [to_tensor(x) for x in arrays]
        outputs = compilation.executable_for(graph, tensors[0].device)(tensors, None)
    return [np.asarray(x) for x in outputs]


def assert_agree(function, *arrays, tolerance=0.0):
    """`function` gives a list of tensors, which are compiled together to save time."""
    pairs = zip(
        results_on("xla", function, arrays), results_on("numpy", function, arrays), strict=True
    )
    for number, (got, expected) in enumerate(pairs):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), number
        if dtypes.is_half(got.dtype):
            got, expected = got.astype(np.float32), expected.astype(np.float32)
        if tolerance:
            np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=f"#{number}")
            continue
        np.testing.assert_array_equal(got, expected, err_msg=f"#{number}")
        if got.dtype.kind == "f":
            zeros = expected == 0
            assert np.array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros])), number


def edges(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        info = np.iinfo(dtype)
        values = [info.min, -3, -2, -1, 0, 1, 2, 7, info.bits - 1, info.bits, 65, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    values = [-np.inf, -6e4, -300, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 300, 6e4, np.inf, np.nan]
    return np.array(values, dtype)


def all_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]


def normal(*shape, dtype=np.float32):
    return (RANDOM.standard_normal(shape) * 3).astype(dtype)


REAL = [dtype for dtype in dtypes.ALL if not dtypes.is_complex(dtype)]
EXACT = [p.neg, p.abs_, p.floor, p.round_, p.not_, p.add, p.sub, p.mul, p.rem, p.max_, p.min_]
EXACT += [p.and_, p.or_, p.xor, p.shift_left, p.shift_right, p.eq, p.lt, p.le, p.div]


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_exact_operations_on_edge_values(dtype):
    chosen = EXACT + [p.pow_] * dtypes.is_integer(dtype)
    chosen = [op for op in chosen if dtypes.KINDS[dtype] in op.kinds]
    assert_agree(lambda *xy: [op(*xy[: op.arity]) for op in chosen], *all_pairs(dtype))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_transcendental_functions_on_edge_values(dtype):
    chosen = [p.sqrt, p.cbrt, p.exp, p.expm1, p.log, p.log1p, p.log2, p.log10, p.sigmoid, p.pow_]
    chosen += [p.sin, p.cos, p.tan, p.asin, p.acos, p.atan, p.atan2, p.sinh, p.cosh, p.tanh]
    chosen += [p.asinh, p.acosh, p.atanh, p.erf, p.erfc, p.erfinv]
    assert_agree(
        lambda *xy: [op(*xy[: op.arity]) for op in chosen],
        *all_pairs(dtype),
        tolerance=200 * np.finfo(dtype).eps,
    )


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_conversion_to_every_dtype(dtype):
    values = edges(dtype)
    if dtypes.is_complex(dtype):
        values = np.append(values, np.array([1j], dtype))
    if dtype in (dtypes.float32, dtypes.float64):
        values = np.append(values, np.array([2**31, 2**32, 2**63, 2**64, -(2**63), 1e30], dtype))
    assert_agree(lambda x: [p.convert(x, dtype=other) for other in dtypes.ALL], values)


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16], ids=str)
def test_half_types_round_after_each_primitive_and_add_up_in_float32(dtype):
    def function(ones):
        column = p.reshape(ones, shape=(4096, 1))
        total = p.dot(p.matrix_transpose(column), column)
        return [(ones * 4096 + ones) - ones * 4096, p.reduce(ones, op="add", axes=(0,)), total]

    assert_agree(function, np.ones(4096, dtype))


@pytest.mark.parametrize("dtype", [dtypes.bool_, dtypes.int8, dtypes.float32], ids=str)
def test_reductions_on_edge_values(dtype):
    names = ["max", "min"] + ["add", "mul"] * dtypes.is_integer(dtype)

    def function(x, empty):
        totals = [p.reduce(each, op=op, axes=(0,)) for op in names for each in (x, empty)]
        return totals + [p.cumulative(x, op=op, axis=0) for op in names]

    assert_agree(function, np.stack(all_pairs(dtype)), np.zeros((0, 3), dtype))


@pytest.mark.parametrize("dtype", [dtypes.bool_, dtypes.uint8, dtypes.bfloat16, dtypes.float64])
def test_sorting_is_stable_with_nan_last(dtype):
    assert_agree(lambda x: [p.argsort(x)], RANDOM.choice(edges(dtype), (3, 50)))


def test_slices_run_backwards_and_may_be_empty():
    settings = [((4, 1), (-2, 3), (3, 2)), ((0, 5), (7, -1), (1, 6)), ((0, 0), (1, 1), (0, 6))]
    assert_agree(
        lambda x: [p.slice_(x, start=a, step=b, shape=c) for a, b, c in settings], normal(5, 6)
    )


@pytest.mark.parametrize("shape", [(), (1,), (0,), (7, 6)])
def test_gather_and_scatter_clamp_and_the_last_write_wins(shape):
    def function(x, updates, rows, columns):
        writes = [p.scatter(x, updates, rows, columns, op=op) for op in ("set", "add")]
        return [p.gather(x, rows), p.gather(x, rows, columns), *writes]

    rows, columns = (np.asarray(RANDOM.integers(-2, 6, shape)) for _ in range(2))
    updates = normal(*shape, 2, dtype=np.int32)
    assert_agree(function, normal(4, 3, 2, dtype=np.int32), updates, rows, columns)


@pytest.mark.parametrize("row", [(), (3, 2)])
@pytest.mark.parametrize(("count", "size"), [(1, 3), (8, 1), (9, 1), (100, 7), (5, 100)])
def test_the_scatter_for_gpus_adds_every_row_once(count, size, row, rules_for_gpus):
    x, rows = (normal(n, *row).round() + 0.5 for n in (size, count))
    places = RANDOM.integers(-1, size + 1, count)
    assert_agree(lambda *operands: [p.scatter(*operands, op="add")], x, rows, places)


@pytest.mark.parametrize(
    ("shape", "window", "strides", "dilation"),
    [
        ((2, 7, 9), (1, 2, 3), (1, 2, 3), (1, 1, 1)),
        ((7, 9), (3, 2), (2, 1), (1, 3)),
        ((40, 3), (11, 1), (3, 2), (2, 1)),
        ((3,), (4,), (1,), (1,)),
        ((), (), (), ()),
    ],
)
def test_windows_and_their_transpose(shape, window, strides, dilation):
    def function(x):
        cut = p.windows(x, window=window, strides=strides, dilation=dilation)
        return [cut, p.overlap_add(cut, shape=shape, strides=strides, dilation=dilation)]

    assert_agree(function, np.asarray(RANDOM.integers(-9, 9, shape)))


@pytest.mark.parametrize(
    ("batch", "ins", "outs", "geometry", "dtype"),
    [
        (2, 3, 4, p.Geometry((9,), (3,), (2,), ((1, 4),), (2,), 1), np.float64),
        (3, 2, 6, p.Geometry((7, 8), (3, 2), (3, 1), ((0, 1), (5, 0)), (1, 3), 3), np.float32),
        (2, 1, 4, p.Geometry((6, 6), (3, 3), (2, 2), ((1, 1),) * 2, (1, 1), 4), np.float32),
        (1, 2, 2, p.Geometry((4, 5, 3), (2,) * 3, (1, 2, 1), ((0, 0),) * 3, (1,) * 3, 1), np.int32),
        (2, 2, 2, p.Geometry((5,), (2,), (1,), ((0, 0),), (1,), 1), np.complex64),
        (2, 1, 1, p.Geometry((2,), (3,), (1,), ((0, 0),), (1,), 1), np.float32),
        (0, 1, 1, p.Geometry((4,), (3,), (1,), ((0, 0),), (1,), 1), np.float32),
    ],
)
def test_convolution_and_its_transposes(batch, ins, outs, geometry, dtype):
    def function(image, kernel, output):
        return [
            p.conv(image, kernel, geometry=geometry),
            p.conv_image_grad(output, kernel, geometry=geometry),
            p.conv_kernel_grad(image, output, geometry=geometry),
        ]

    image = normal(batch, *geometry.size, ins * geometry.groups, dtype=dtype)
    kernel = normal(*geometry.window, ins, outs, dtype=dtype)
    output = normal(batch, *geometry.positions, outs, dtype=dtype)
    assert_agree(function, image, kernel, output, tolerance=1e-4)


@pytest.mark.parametrize(
    ("geometry", "dtype"),
    [
        (p.Geometry((7, 12), (3, 2), (3, 1), ((0, 1), (5, 0)), (1, 3), 3), np.int64),
        (p.Geometry((9,), (3,), (2,), ((1, 4),), (2,), 1), np.int8),
        (p.Geometry((3, 4, 2, 3), (2,) * 4, (1, 2, 1, 1), ((0, 1),) * 4, (1,) * 4, 2), np.float32),
    ],
)
def test_convolutions_that_cudnn_lacks(geometry, dtype, rules_for_gpus):
    test_convolution_and_its_transposes(2, 2, 6, geometry, dtype)


def test_products_over_nothing_are_zero():
    assert_agree(lambda a, b: [p.dot(a, b)], normal(2, 3, 0), normal(2, 0, 4))


@pytest.mark.parametrize(
    ("indices", "wrap"),
    [
        *itertools.product([np.array([[1, 3], [-4, 9]]), np.array([0, -4, 3], np.int8)], [True]),
        (np.array([2, -1]), False),
        (np.array([0, 2**64 - 1], np.uint64), True),
    ],
)
def test_a_bad_index_raises_the_reference_error(indices, wrap):
    def function(index):
        fine = p.check_index(p.filled(0, index.spec), size=1, wrap=False, what="row")
        first = p.check_index(index, size=3, wrap=wrap, what="label")
        return [fine, first, p.check_index(index, size=1, wrap=False, what="column")]

    messages = set()
    for device in ("numpy", "xla"):
        with pytest.raises(IndexError, match="label") as caught:
            results_on(device, function, [indices])
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_good_indices_wrap():
    assert_agree(
        lambda i: [p.check_index(i, size=300, wrap=True, what="index")], edges(dtypes.int8)
    )

"""What the table of values leaves out: dtypes, varying shapes, edges of gradients, bad input."""

import numpy as np
import pytest
from einops import array_api as einops

import ranvier as rv

ONES = np.ones((2, 3), np.float32)
IMAGE = np.ones((1, 4, 4, 2), np.float32)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((rv.int8, rv.uint8), rv.int16), ((rv.int64, rv.float16), rv.float16),
        ((rv.float16, rv.bfloat16), rv.float32), ((rv.float64, rv.complex64), rv.complex128),
        ((rv.bool, 1), rv.int64), ((rv.int8, 1), rv.int8), ((rv.int8, 1.0), rv.float32),
        ((rv.bfloat16, 1.0), rv.bfloat16), ((rv.float64, 1j), rv.complex128),
    ],
    ids=str,
)  # fmt: skip
def test_promotion(values, dtype):
    first, second = (rv.ones(2, v) if isinstance(v, np.dtype) else v for v in values)
    assert rv.result_type(*values) == (first + second).dtype == (second * first).dtype == dtype


def test_facts_about_dtypes():
    assert rv.finfo(rv.complex64)[:5] == (
        32,
        2**-23,
        *np.float32([3.4028235e38, -3.4028235e38]),
        2**-126,
    )
    assert rv.finfo(rv.ones(1, rv.bfloat16)).eps == 2**-7
    assert rv.iinfo(rv.uint64).max == 2**64 - 1
    assert rv.isdtype(rv.uint8, ("bool", "integral")) and not rv.isdtype(rv.bool, "numeric")
    assert rv.can_cast(rv.float32, rv.complex64) and not rv.can_cast(rv.uint64, rv.int64)
    info = rv.__array_namespace_info__()
    assert info.default_device() == rv.empty(1).device in info.devices()
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]


def test_new_tensors_follow_their_device():
    placed = rv.zeros(2, device="xla")
    assert placed.device.startswith("xla")
    for made in (rv.empty_like(placed), rv.arange(2, device="xla"), *rv.nonzero(placed)):
        assert made.device == placed.device


@pytest.mark.parametrize(
    "name", ["nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"]
)
def test_shapes_that_depend_on_the_data(name, backend):
    x = np.array([[2, 0, np.nan], [2, np.nan, -1]])
    ours, theirs = (rv.tree.leaves(getattr(xp, name)(x)) for xp in (rv, np))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.asarray(found), wanted, strict=True)
    with pytest.raises(rv.Error, match="traced"):
        rv.jit(getattr(rv, name))(x)


@pytest.mark.parametrize("dtype", [rv.float16, rv.bfloat16], ids=str)
def test_half_types_accumulate_in_float32(dtype, backend):
    x = rv.asarray(np.tile([300.0, 304.0], 40_000).astype(dtype))
    results = rv.jit(lambda x: [rv.mean(x), rv.var(x), rv.std(x), rv.window_mean(x, x.shape)])(x)
    assert [(r.dtype, r.item()) for r in results] == [(dtype, v) for v in (302, 4, 2, 302)]


def test_division_at_the_edges(backend):
    def divisions(x, y):
        return x // y, x % y

    low = np.iinfo(np.int32).min
    results = rv.jit(divisions)(np.int32([5, -5, low]), np.int32([0, 0, -1]))
    assert [r.tolist() for r in results] == [[0, 0, low], [0, 0, 0]]
    x, y = np.array([6.0, -6.0, 0.0, -0.0, 1.0]), np.array([-3.0, 3.0, -1.0, 1.0, 0.1])
    for ours, theirs in zip(rv.jit(divisions)(x, y), divisions(x, y), strict=True):
        assert np.asarray(ours).tobytes() == theirs.tobytes()


def test_numbers_beyond_the_dtype():
    assert rv.clip(rv.ones(1, rv.uint8), rv.asarray(300)).tolist() == [255]
    assert rv.eye(1, k=2**70).tolist() == [[0]]
    assert rv.tril([[1, 2]], 2**70).tolist() == [[1, 2]]
    assert rv.pad(rv.asarray([1e40], rv.float32), 1, constant_values=1e40).tolist() == [rv.inf] * 3
    assert (rv.ones(1, rv.bfloat16) * 2**70).tolist() == [2**70]
    assert rv.expm1([complex(-rv.inf, rv.inf), 1e-20]).tolist() == [-1, np.float32(1e-20)]


def test_conv_transpose_with_groups_equals_pytorch():
    import torch

    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 4, 5, 6)), rng.normal(size=(3, 2, 2, 6))
    options = {"padding": (1, 0), "output_padding": (1, 2), "dilation": (2, 1), "groups": 3}
    theirs = torch.nn.functional.conv_transpose2d(
        torch.tensor(x).permute(0, 3, 1, 2),
        torch.tensor(kernel).permute(3, 2, 0, 1),
        stride=(2, 3),
        **options,
    )
    ours = rv.conv_transpose(x, kernel, strides=(2, 3), **options)
    np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1).numpy(), atol=1e-12)


GRADIENTS = {
    "clip": (lambda x: rv.clip(x, -1, 1) @ rv.asarray([2.0, -3, 5]), [0.5, -0.5, 4], [2, -3, 0]),
    "std of equals": (rv.std, [2.0, 2.0], [0, 0]),
    "hypot at the origin": (lambda x: rv.hypot(x[0], x[1]), [0.0, 0.0], [0, 0]),
    "abs at zero": (lambda x: rv.sum(abs(x)), [0.0, -1.0], [0, -1]),
    "powers at zero": (lambda x: rv.sum(x**2 + x**1 + x**0 + x**20), [0.0], [1]),
    "prod with a zero": (rv.prod, [0.0, 2, 3], [6, 0, 0]),
    "tied max": (rv.max, [1.0, 1.0, 0], [0.5, 0.5, 0]),
    "tied window": (lambda x: rv.window_max(x, 3)[0], [1.0, 1.0, 0], [1, 0, 0]),
    "masked logsumexp": (rv.logsumexp, [-np.inf, 3.0], [0, 1]),
    "all masked logsumexp": (rv.logsumexp, [-np.inf, -np.inf], [0, 0]),
    "masked logaddexp": (lambda x: rv.logaddexp(x[0], x[1]), [-np.inf, 3.0], [0, 1]),
    "exact remainder": (lambda x: rv.sum(x % 2), [4.0, -4.0], [1, 1]),
    "unchosen branch": (lambda x: rv.sum(rv.where(x > 0, rv.sqrt(x), 0)), [0.0], [np.nan]),
}


def test_gradients_at_edges(backend):
    def gradients(points):
        return {name: rv.grad(row[0])(points[name]) for name, row in GRADIENTS.items()}

    found = rv.jit(gradients)({name: np.float32(row[1]) for name, row in GRADIENTS.items()})
    for name, (_, _, wanted) in GRADIENTS.items():
        np.testing.assert_array_equal(found[name], wanted, err_msg=name)


@pytest.mark.parametrize(
    ("use", "bad"),
    [
        (lambda i: rv.ones(3)[i], 3),
        (lambda i: rv.ones(3).at[i].add(1), -4),
        (lambda i: rv.take(ONES, i, axis=1), 3),
        (lambda i: rv.take_along_axis(ONES, rv.full((1, 1), i)), 3),
        (lambda i: rv.gather(ONES, [0, i]), 3),
        (lambda i: rv.scatter(ONES, [i], 0), 2),
        (lambda i: rv.dynamic_slice(ONES, [0, i], (2, 2)), 2),
        (lambda i: rv.dynamic_update_slice(ONES, ONES[:1], [i, 0]), -1),
        (lambda i: rv.one_hot(i, 3), -1),
        (lambda i: rv.one_hot(i, 3), 3),
    ],
)
def test_an_index_out_of_range_raises_compiled_or_not(use, bad, backend):
    for function in (use, rv.jit(use)):
        function(0)
        with pytest.raises(IndexError, match=f" {bad} is out of range"):
            function(bad).tolist()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: rv.zeros((2**40, 2**40)), MemoryError, "No machine"),
        (lambda: rv.zeros(2**55), MemoryError, "not enough memory"),
        (lambda: rv.zeros(-1), ValueError, "negative"),
        (lambda: rv.zeros((1,) * 65), ValueError, "at most 64 axes"),
        (lambda: rv.jit(rv.roll)(ONES, 0.5), TypeError, "integer"),
        (lambda: rv.zeros(2, 3), TypeError, "not a dtype"),
        (lambda: rv.full(2, 300, rv.int8), ValueError, "300"),
        (lambda: rv.arange(0, 1, 0), ValueError, "zero"),
        (lambda: rv.arange(rv.inf), ValueError, "finite"),
        (lambda: rv.arange(300, dtype=rv.uint8), ValueError, "299"),
        (lambda: rv.tril([1, 2]), ValueError, "matrix"),
        (lambda: rv.one_hot([0.0], 2), TypeError, "integer"),
        (lambda: rv.from_dlpack([1]), TypeError, "DLPack"),
        (lambda: rv.astype([1j], rv.float32), TypeError, "rv.real"),
        (lambda: rv.bitcast(ONES, rv.int8), TypeError, "widths"),
        (lambda: rv.isdtype(rv.int8, "integer"), ValueError, "integral"),
        (lambda: rv.sum(ONES, axis=2), IndexError, "axis 2 is out of range"),
        (lambda: rv.sum(ONES, axis=(0, -2)), ValueError, "twice"),
        (lambda: rv.sum(ONES, axis=0.5), TypeError, "integer"),
        (lambda: rv.max(ONES[:0]), ValueError, "empty"),
        (lambda: rv.median(ONES[:0], axis=0), ValueError, "empty"),
        (lambda: rv.cumulative_sum(ONES), ValueError, "axis="),
        (lambda: rv.top_k(ONES, 4), ValueError, "k=4"),
        (lambda: rv.searchsorted(ONES, 1), ValueError, "vector"),
        (lambda: rv.reshape(ONES, (4, -1)), ValueError, "6 elements"),
        (lambda: rv.squeeze(ONES, 0), ValueError, "must be 1"),
        (lambda: rv.permute_dims(ONES, (0,)), ValueError, "each axis"),
        (lambda: rv.stack(3), TypeError, "sequence"),
        (lambda: rv.dynamic_slice([1, 2], 1, [1]), ValueError, "for each axis"),
        (lambda: rv.stack([]), ValueError, "at least one"),
        (lambda: rv.stack([ONES, ONES[:1]]), ValueError, r"index 1 has \(1, 3\)"),
        (lambda: rv.concat([ONES, ONES.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda: rv.concat([ONES, ONES[0]], axis=1), ValueError, r"\(2, 3\) and \(3,\)"),
        (lambda: rv.split(ONES, 2, axis=1), ValueError, "equal pieces"),
        (lambda: rv.split(ONES, [2, 1], axis=1), ValueError, "rise"),
        (lambda: rv.repeat(ONES, [1, -1], axis=0), ValueError, "0 or more"),
        (lambda: rv.pad(ONES, -1), ValueError, "at least 0"),
        (lambda: rv.pad(ONES, [(1, 1)] * 3), ValueError, "2 axes"),
        (lambda: rv.pad(ONES, 1, "mirror"), ValueError, "reflect"),
        (lambda: rv.pad(ONES[:0], 1, "edge"), ValueError, "empty"),
        (lambda: rv.take(ONES, [0.0], axis=0), TypeError, "integer"),
        (lambda: rv.take_along_axis(ONES, [0]), ValueError, "as many axes"),
        (lambda: rv.dynamic_slice(ONES, [0, 0], (3, 1)), ValueError, "fits"),
        (lambda: rv.matmul(ONES, ONES), ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda: rv.vecdot(ONES, ONES[:, :1]), ValueError, "differ"),
        (lambda: rv.tensordot(ONES, ONES, 1), ValueError, "differ"),
        (lambda: rv.einsum("ij,jk", ONES, ONES), ValueError, "'j' has two sizes"),
        (lambda: rv.einsum("ii", ONES[:1]), ValueError, "'i' has two sizes"),
        (lambda: rv.einsum("ij->k", ONES), ValueError, "output"),
        (lambda: rv.einsum("ijk", ONES), ValueError, "does not fit"),
        (lambda: rv.einsum("i,j", ONES), ValueError, "2 operands"),
        (lambda: rv.einsum("i1", ONES), ValueError, "letters"),
        (lambda: rv.conv(IMAGE, rv.ones((3, 3, 1, 2))), ValueError, "groups=1"),
        (lambda: rv.conv(IMAGE, rv.ones((3, 2, 2))), ValueError, "spatial"),
        (lambda: rv.conv(IMAGE, rv.ones((5, 5, 2, 2))), ValueError, "does not fit"),
        (lambda: rv.conv(IMAGE, rv.ones((3, 3, 2, 2)), padding="SAME"), ValueError, "'same'"),
        (lambda: rv.conv(IMAGE, rv.ones((3, 3, 2, 2)), strides=0), ValueError, "at least 1"),
        (lambda: rv.conv_transpose(IMAGE, IMAGE, output_padding=1), ValueError, "less than"),
        (lambda: rv.window_max(IMAGE, (2, 2)), ValueError, "as 4"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message) as caught:
        use()
    assert isinstance(caught.value, rv.Error)


@pytest.mark.parametrize(
    ("function", "primitives"),
    [
        (lambda x: rv.stack([x] * 35), ["concatenate", "reshape"]),
        (lambda x: rv.pad(rv.roll(rv.tile(rv.concat([x]), 1), 0, 0), 0), []),
        (lambda x: rv.einsum("ij,jk", x, x), ["dot"]),
        (lambda x: rv.window_max(x, 2), ["windows", "reduce"]),
        (lambda x: rv.dynamic_slice(x, [1, 0], (2, 2)), ["slice"]),
    ],
)
def test_graphs_are_lean(function, primitives):
    graph = rv.make_graph(function)(rv.Spec((3, 3), rv.float32))
    assert [equation.primitive.name for equation in graph.equations] == primitives


def test_einops(backend):
    def rearrangements(x):
        packed, shapes = einops.pack([x, x[:, 0]], "b * c")
        return [
            einops.rearrange(x, "b (h k) c -> h b (c k)", k=2),
            einops.rearrange([x, x], "n b h c -> b n h c"),
            einops.repeat(x, "b h c -> b (h 2) c n", n=3),
            *[einops.reduce(x, "b (h 2) c -> c h", op) for op in ("sum", "mean", "max", "prod")],
            *einops.unpack(packed, shapes, "b * c"),
        ]

    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    for results in (rearrangements(rv.asarray(x)), rv.jit(rearrangements)(x)):
        for ours, theirs in zip(results, rearrangements(x), strict=True):
            assert isinstance(ours, rv.Tensor)
            np.testing.assert_allclose(np.asarray(ours), theirs, strict=True)


RAMP = np.arange(12.0).reshape(3, 4) ** 2


@pytest.mark.parametrize(
    ("use", "number"),
    [
        (lambda xp, n: xp.roll(RAMP, n), -14),
        (lambda xp, n: xp.roll(RAMP, (n, 1), (1, 0)), 5),
        (lambda xp, n: xp.roll(RAMP, n if xp is rv else int(n) % RAMP.size), np.uint64(2**64 - 1)),
        (lambda xp, n: xp.var(RAMP, 0, correction=n), 1),
        (lambda xp, n: xp.std(RAMP, correction=n), 0.1),
        (lambda xp, n: xp.clip(RAMP.astype(np.uint8), -n, n), 300),
        (lambda xp, n: xp.clip(RAMP.astype(np.uint64), -n, n), 30),
        (lambda xp, n: xp.linspace(n, 0, 4, dtype=xp.int32), -10),
    ],
)
def test_a_python_number_means_the_same_traced_as_plain(backend, use, number):
    expected = use(np, number)
    for found in (use(rv, number), rv.jit(lambda n: use(rv, n))(number)):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-13)


@pytest.mark.parametrize(
    "use",
    [
        lambda xp: xp.eye(3, 4, 1, xp.int8),
        lambda xp: xp.diff(RAMP, 2, 0),
        lambda xp: xp.searchsorted(RAMP[0], RAMP[0], "right"),
        lambda xp: xp.fft.rfft(RAMP, 6, 0, None),
        lambda xp: xp.fft.hfft(RAMP, norm=None),
        lambda xp: xp.fft.fftfreq(4, 0.5),
        lambda xp: abs(xp.linalg.svd(RAMP[:, :2], False).U),
        lambda xp: abs(xp.linalg.qr(RAMP[:, :2], "complete").R),
    ],
)
def test_options_may_be_passed_by_position_as_in_numpy(use):
    np.testing.assert_allclose(use(rv), use(np), atol=1e-9)


def test_the_gradient_of_atan2_at_the_origin_is_zero():
    assert [slope.item() for slope in rv.grad(rv.atan2, (0, 1))(0.0, 0.0)] == [0, 0]


def test_a_numpy_name_that_the_standard_lacks_points_to_its_counterpart():
    with pytest.raises(AttributeError, match=r"Use rv\.concat "):
        _ = rv.concatenate

"""Combining at indices, by `.at[]` and the segment functions, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ranvier as rv

OPS = ("multiply", "max", "min")
IDS = np.array([3, 0, 3, 3, 1, 0])
INDICES = [IDS, (IDS, IDS % 3), (slice(None), IDS % 3), (slice(1, 4), 2), np.arange(5) % 2 == 0]
# Few values, so that there are ties and zeros.
X = np.random.default_rng(0).integers(-1, 3, (5, 3)).astype(np.float32)
ROWS = np.random.default_rng(1).integers(-1, 3, (6, 3)).astype(np.float32)


def everything(x, updates):
    return [getattr(x.at[i], op)(u) for op in OPS for i, u in zip(INDICES, updates, strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.int8, rv.bfloat16], ids=str)
def test_at_agrees_with_jax(dtype, backend):
    x = X.astype(dtype)
    updates = [np.resize(ROWS, x[index].shape).astype(dtype) for index in INDICES[:-1]] + [2]
    ours = rv.jit(lambda x: everything(x, updates))(x)
    for found, wanted in zip(ours, everything(jnp.asarray(x), updates), strict=True):
        assert found.dtype == dtype
        assert found.tolist() == wanted.tolist()


def test_extremes_let_nan_win_and_order_zeros(backend):
    def extremes(x, updates):
        place = x.at[np.array([0, 0, 1, 2, 2, 3, 3])]
        return place.max(updates), place.min(updates)

    x = np.array([1, np.nan, 0.0, -0.0], np.float32)
    updates = np.array([np.nan, 2, 3, -0.0, 0.0, 0.0, -0.0], np.float32)
    assert str([each.tolist() for each in rv.jit(extremes)(x, updates)]) == (
        "[[nan, nan, 0.0, 0.0], [nan, nan, -0.0, -0.0]]"
    )
    either, both = rv.jit(extremes)(x == 0, updates > 0)
    assert (either.tolist(), both.tolist()) == ([True] * 4, [False] * 4)


@pytest.mark.parametrize("op", ["max", "min"])
def test_ties_share_the_gradient_as_in_jax(op):
    def total(x, rows):
        return (getattr(x.at[IDS], op)(rows) * (X + 5)).sum()

    wanted = jax.grad(total, (0, 1))(jnp.asarray(X), ROWS)
    for ours, theirs in zip(rv.grad(total, (0, 1))(X, ROWS), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_segments_agree_with_jax_where_some_are_empty(dtype, backend):
    rows, names = ROWS.astype(dtype), ("segment_sum", "segment_max", "segment_min")
    ours = rv.jit(lambda rows: [getattr(rv, name)(rows, IDS, 5) for name in names])(rows)
    for found, name in zip(ours, names, strict=True):
        assert found.tolist() == getattr(jax.ops, name)(rows, IDS, 5).tolist()
    sizes = np.maximum(np.bincount(IDS, minlength=5), 1)[:, None]
    np.testing.assert_allclose(rv.segment_mean(rows, IDS, 5), np.asarray(ours[0]) / sizes)


@pytest.mark.parametrize("dtype", [rv.uint8, rv.int8, rv.int32], ids=str)
def test_a_segment_sum_widens_as_a_sum_does(dtype):
    values = rv.full(3, rv.iinfo(dtype).max, dtype)
    total = rv.segment_sum(values, [0, 0, 0], 1)
    assert (total.item(), total.dtype) == (3 * rv.iinfo(dtype).max, rv.sum(values).dtype)


def test_segments_of_any_shape():
    assert rv.segment_sum(ROWS > 0, IDS[:, None] + [0, 0, 0], 4).tolist() == [
        (ROWS[n == IDS] > 0).sum() for n in range(4)
    ]
    assert rv.segment_mean(rv.zeros((0, 1)), [], 2).tolist() == [[0], [0]]
    assert rv.segment_mean(np.full(3000, 6e4, np.float16), [0] * 3000, 1).tolist() == [6e4]


@pytest.mark.parametrize(
    ("ids", "count", "kind", "message"),
    [
        ([0, 3], 3, IndexError, "segment id 3"),
        ([0, -1], 3, IndexError, "segment id -1"),
        ([0, 0], 0, IndexError, "segment id 0"),
        ([0.0, 1.0], 3, TypeError, "float32"),
        ([0, 1, 1], 3, ValueError, "one segment id"),
        ([0, 1], -1, ValueError, "count of segments"),
    ],
)
def test_bad_segments(ids, count, kind, message, backend):
    with pytest.raises(kind, match=message) as caught:
        rv.jit(lambda ids: rv.segment_max(rv.ones(2), ids, count))(
            np.array(ids, "f" if kind is TypeError else int)
        ).tolist()
    assert isinstance(caught.value, rv.Error)
